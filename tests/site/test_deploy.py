"""The deploy script against a local bare repository, and what the workflows may do."""

import os
import subprocess
import sys

import pytest
import yaml

from scripts import deploy


@pytest.fixture
def remote(tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "remote.git"], check=True)
    return tmp_path / "remote.git"


@pytest.fixture
def make_site(tmp_path_factory):
    def make(*names):
        folder = tmp_path_factory.mktemp("site")
        for name in ("index.html", ".tested", *names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)
        return folder

    return make


def run(*arguments):
    return deploy.main([str(argument) for argument in arguments])


def published(remote):
    return set(deploy.git(remote, "ls-tree", "-r", "--name-only", "gh-pages").split())


def test_main_and_previews_come_and_go_without_touching_each_other(remote, make_site):
    assert run("publish", remote, make_site("old.html"), "--pr", 1) == 0
    assert run("publish", remote, make_site("old.html", "_static/a.css")) == 0
    assert run("publish", remote, make_site(), "--pr", 12) == 0
    assert run("publish", remote, make_site("notebooks/a.ipynb", "wheels/a.whl")) == 0
    assert run("publish", remote, make_site("new.html"), "--pr", 1) == 0
    stays = {".nojekyll", "index.html", "notebooks/a.ipynb", "wheels/a.whl"}
    stays.add("previews/pr-12/index.html")
    assert published(remote) == stays | {"previews/pr-1/index.html", "previews/pr-1/new.html"}
    for _ in range(2):
        assert run("remove", remote, "--pr", 1) == 0
        assert published(remote) == stays
    assert deploy.git(remote, "rev-list", "--count", "gh-pages") == "1"


def test_a_deploy_keeps_the_wheels_that_saved_notebooks_install(remote, make_site):
    wheels = ["wheels/rlfleet-0.1.0-py3-none-any.whl", "wheels/rlfleet-0.2.1-py3-none-any.whl"]
    for wheel in wheels:
        assert run("publish", remote, make_site(wheel)) == 0
        assert run("publish", remote, make_site(wheel), "--pr", 1) == 0
    assert published(remote) >= {*wheels, *(f"previews/pr-1/{wheel}" for wheel in wheels)}
    assert run("remove", remote, "--pr", 1) == 0
    assert published(remote) == {".nojekyll", "index.html", *wheels}


def test_removing_from_a_repository_with_no_site_does_nothing(remote):
    assert run("remove", remote, "--pr", 1) == 0
    assert deploy.git(remote, "branch") == ""


def test_a_deploy_that_loses_a_race_keeps_the_winner(remote, make_site, monkeypatch):
    replace = deploy.replace

    def after_another(*arguments):
        monkeypatch.setattr(deploy, "replace", replace)
        run("publish", remote, make_site(), "--pr", 2)
        replace(*arguments)

    monkeypatch.setattr(deploy, "replace", after_another)
    assert run("publish", remote, make_site(), "--pr", 1) == 0
    assert published(remote) >= {"previews/pr-1/index.html", "previews/pr-2/index.html"}


def test_dot_files_are_not_published(remote, make_site):
    assert run("publish", remote, make_site(".git/config", "a/.gitattributes")) == 0
    assert published(remote) == {".nojekyll", "index.html"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda site: (site / ".tested").unlink(), "preview or a partial build"),
        (lambda site: (site / "index.html").unlink(), "no index.html"),
        (lambda site: (site / "link").symlink_to("index.html"), "symbolic links"),
        (lambda site: (site / "previews").mkdir(), "previews"),
    ],
)
def test_an_unfit_site_is_refused(remote, make_site, capsys, spoil, cause):
    site = make_site()
    spoil(site)
    assert run("publish", remote, site) == 1
    assert cause in capsys.readouterr().err
    assert deploy.git(remote, "branch") == ""


@pytest.mark.parametrize("number", ["", "0", "../1"])
def test_a_bad_number_is_refused(remote, number, capsys):
    with pytest.raises(SystemExit):
        run("remove", remote, "--pr", number)
    assert "not the number of a pull request" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "url"),
    [
        (["Owner/name"], "https://owner.github.io/name"),
        (["owner/owner.github.io", "--pr", 4], "https://owner.github.io/previews/pr-4"),
        (["o/n", "--site", "https://example.org/", "--pr", 4], "https://example.org/previews/pr-4"),
    ],
)
def test_settings_give_the_address_where_a_build_will_be(arguments, url, capsys):
    run("settings", *arguments)
    assert f"SITE_URL={url}\n" in capsys.readouterr().out


def test_no_job_that_can_write_checks_out_a_pull_request(root):
    writers = 0
    for path in root.glob(".github/workflows/*.yml"):
        workflow = yaml.safe_load(path.read_text())
        for job in workflow["jobs"].values():
            assert not any("${{" in step.get("run", "") for step in job["steps"])
            if "write" in job.get("permissions", workflow["permissions"]).values():
                writers += 1
                assert list(workflow[True]) == ["workflow_run"]  # YAML reads the key `on` as true
                (checkout,) = (step for step in job["steps"] if "checkout" in step.get("uses", ""))
                assert checkout["with"]["ref"] == "${{ github.event.repository.default_branch }}"
    assert writers == 1


def workflow(root, name):
    return yaml.safe_load((root / f".github/workflows/{name}.yml").read_text())


def test_publishing_waits_for_no_job_on_an_unpinned_torch(root):
    awaited = workflow(root, "publish")[True]["workflow_run"]["workflows"]
    texts = [path.read_text() for path in root.glob(".github/workflows/*.yml")]
    unpinned = {yaml.safe_load(text)["name"] for text in texts if "check-torch" in text}
    assert unpinned and unpinned.isdisjoint(awaited)


def test_closing_a_request_starts_publish_without_pull_request_target(root):
    closed = workflow(root, "closed")
    assert closed[True] == {"pull_request": {"types": ["closed"]}}
    assert closed["name"] in workflow(root, "publish")[True]["workflow_run"]["workflows"]
    for path in root.glob(".github/workflows/*.yml"):
        assert "pull_request_target" not in yaml.safe_load(path.read_text())[True]


@pytest.mark.parametrize(
    ("closed", "left"), [("1 3 7", {2}), ("7", {1, 2, 3}), ("", {1, 2, 3})], ids=str
)
def test_publish_removes_closed_previews_and_asks_for_a_build_if_the_branch_moved(
    root, remote, make_site, tmp_path, closed, left
):
    for number in (1, 2, 3):
        run("publish", remote, make_site(), "--pr", number)
    gh = tmp_path / "gh"
    gh.write_text(
        f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\n'
        f'case "$*" in "pr list --state closed"*) echo {closed};; *has_pages) echo true;; esac\n'
    )
    gh.chmod(0o755)
    job = workflow(root, "publish")["jobs"]["publish"]
    assert job["permissions"]["pages"] == "write"
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REMOTE": remote, "RUNNER_TEMP": tmp_path}
    for step in job["steps"]:
        if "run" in step and "if" not in step:
            subprocess.run(["bash", "-e", "-c", step["run"]], cwd=root, env=env, check=True)
    assert published(remote) == {".nojekyll", *(f"previews/pr-{n}/index.html" for n in left)}
    asked = "POST repos/{owner}/{repo}/pages/builds" in (tmp_path / "calls").read_text()
    assert asked == (left != {1, 2, 3})


def test_the_first_publish_succeeds_before_pages_is_set_up(root, remote, make_site, tmp_path):
    gh = tmp_path / "gh"
    gh.write_text('#!/bin/sh\ncase "$*" in *has_pages) echo false;; *pages/builds) exit 1;; esac\n')
    gh.chmod(0o755)
    make_site().rename(tmp_path / "site")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REMOTE": remote, "RUNNER_TEMP": tmp_path}
    for step in workflow(root, "publish")["jobs"]["publish"]["steps"]:
        if "run" in step and ("if" not in step or step["name"] == "Deploy main"):
            said = subprocess.check_output(["bash", "-e", "-c", step["run"]], cwd=root, env=env)
    assert "index.html" in published(remote)
    assert b"Settings > Pages" in said


def test_ci_allows_user_namespaces_and_fails_without_them(root, tmp_path):
    steps = [step.get("run", "") for step in workflow(root, "test")["jobs"]["test"]["steps"]]
    assert "unprivileged_userns=0" in "".join(steps[: steps.index("bash .ci/run")])
    assert "REQUIRE_NAMESPACES=1" in (root / ".ci/run").read_text()
    command = [sys.executable, "-m", "pytest", "-qx", "tests/test_two_hosts.py"]
    env = {"PATH": str(tmp_path), "REQUIRE_NAMESPACES": "1"}  # with no `unshare` on it
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Failed: Namespaces need" in done.stdout
