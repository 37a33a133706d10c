# Runs the code of a pull request, so it can only read. publish.yml takes the site from here.
name: Test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          fetch-depth: 0 # a test looks up the commits that stored results cite
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - name: Set the addresses
        env:
          PR: ${{ github.event.pull_request.number }}
          SITE: ${{ vars.SITE_URL }}
        run: python scripts/deploy.py settings "$GITHUB_REPOSITORY" --site "$SITE" ${PR:+--pr "$PR"} >> "$GITHUB_ENV"
      - name: Allow the user namespaces that the two-host tests make
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Build and test
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
        run: bash .ci/run
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: _build/html
          include-hidden-files: true
          retention-days: 7
