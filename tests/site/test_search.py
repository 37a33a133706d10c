"""Searching the built site in a real browser."""

import dataclasses
import re
import tomllib
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import pytest
from search import add_terms, entries_of

import rlfleet

DEVICES = (
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
)
TRACEBACK = f"""Traceback (most recent call last):
  File "/home/me/train.py", line 12, in <module>
    algo.train(max_steps=1000)
  File "/home/me/.venv/lib/python3.11/site-packages/torch/nn/modules/linear.py", in forward
    return F.linear(input, self.weight, self.bias)
RuntimeError: {DEVICES} (when checking argument for argument mat1 in method wrapper_CUDA_addmm)"""
# Each query, and the start of an address that must be among the first three results.
QUERIES = {
    "ppo clipping": "ppo.html",
    "resume from checkpoint": (
        "checkpoints.html",
        "faults_and_checkpoints.html",
        "cli.html#resume",
    ),
    "evaluate a model": ("cli.html#evaluate", "api.html#rlfleet.IMPALA.evaluate"),
    "train on gpu": "gpus.html",
    "install on windows": "install.html#which-systems-work",
    "NaN loss": "symptoms.html#row-the-loss-is-nan",
    "agent not learning": "symptoms.html",
    "No module named 'rlfleet'": "install.html",
    "custom environment": "your_own_environment.html",
    "how do I use a custom environment": "your_own_environment.html",
    "custom network": "algorithms.html#your-own-network",
    "hyperparameters": "settings.html",
    "hyperparameter": "settings.html",
    "SB3": "names.html",
    "n_steps": "names.html",
    "ent_coef": "names.html#row-entropy-coef",
    "reproducible": "algorithms.html#what-repeats",
    "not learning": "symptoms.html#it-does-not-learn",
    "my agent is not learning": "symptoms.html",
    "behavior policy": "glossary.html#term-behaviour-policy",
    "normalizer": "glossary.html#term-normaliser",
    "install": "install.html",
    "windows": "install.html#which-systems-work",
    "V-trace": "vtrace.html",
    "vtrace": "vtrace.html",
    "--stop-return": "cli.html#cmdoption-rlfleet-train-stop-return",
    "load_policy": "api.html#rlfleet.load_policy",
    "policy.act": "api.html#rlfleet.",
    "policy_lag": "results.html#row-policy-lag",
    "tensorboard": "cli.html#the-run-folder",
    "torchrun": "backends.html",
    "replay buffer": "replay_and_aggregators.html",
    "truncation bootstrap": "episode_boundaries.html",
    "checkp": "checkpoints.html",
    "NaN": "symptoms.html#row-",
    "greedy worse than sampling": "symptoms.html#row-the-greedy-policy",
    DEVICES: "symptoms.html#row-expected-all-tensors",
    TRACEBACK: "symptoms.html#row-expected-all-tensors",
    "RuntimeError: mat1 and mat2 must have the same dtype, but got Double and Float": (
        "symptoms.html#row-mat1"
    ),
    "rlfleet.errors.NotFinite: The loss is NaN or infinite at update 12: value.": (
        "symptoms.html#row-the-loss-is-nan"
    ),
    "RPCErr:1:RPC ran for more than set timeout (60000 ms) and will now be marked with an error": (
        "symptoms.html#row-rpc-ran"
    ),
}

TYPED = tomllib.loads(Path(__file__).with_name("search_queries.toml").read_text(encoding="utf-8"))


@pytest.fixture
def search(page, address):
    def search(query):
        page.goto(f"{address}/search.html?q={quote(query)}")
        page.wait_for_selector(".search-summary:not(:empty)")
        links = page.locator(".results > li > a").all()
        return [link.get_attribute("href").rpartition("/")[2] for link in links[:3]]

    return search


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: query[:30])
def test_a_query_puts_the_right_page_in_the_first_three(search, query):
    found = search(query)
    assert any(link.startswith(QUERIES[query]) for link in found), found


@pytest.mark.parametrize("table", TYPED)
def test_nine_in_ten_typed_queries_put_a_right_page_in_the_first_three(page, site, table):
    page.goto(f"{site.as_uri()}/search.html")
    first_three = "(text) => Search.find(text).pages.slice(0, 3).map(([hit]) => hit.entry.docname)"
    missed = {}
    for query, right in TYPED[table].items():
        found = [PurePosixPath(docname).name for docname in page.evaluate(first_three, query)]
        if not set(found) & set(right):
            missed[query] = found
    assert len(missed) <= len(TYPED[table]) / 10, missed


@pytest.mark.parametrize(
    ("query", "name"),
    [("entropy_coef", "entropy_coef"), ("--entropy-coef", "entropy_coef"), ("learning rate", "lr")],
)
def test_a_setting_comes_first_with_its_own_default(search, page, query, name):
    assert search(query)[0] == f"settings.html#setting-{name}"
    fields = {field.name: field for field in dataclasses.fields(rlfleet.PPO.config_class)}
    excerpt = page.locator(".results > li > p").first.inner_text()
    assert re.search(rf"Default: .*\b{fields[name].default}\b", excerpt)


@pytest.mark.parametrize(
    ("query", "target"),
    [
        ("PPO", "ppo.html"),
        ("clip_range", "settings.html#setting-clip"),
        ("num_env_runners", "settings.html#setting-workers"),
        ("num_envs_per_env_runner", "settings.html#setting-envs_per_worker"),
        ("num_learners", "settings.html#setting-learners"),
        ("multi-GPU", "learners.html"),
        ("cudagraphs", "gpu_utilisation.html#cuda-graphs"),
        ("PureJaxRL", "environments_on_the_gpu.html"),
        ("early stopping", "cli.html#cmdoption-rlfleet-train-stop-return"),
        ("out of memory", "symptoms.html#row-"),
        ("Address already in use", ("symptoms.html#row-", "backends.html#")),
    ],
)
def test_words_from_other_libraries_and_errors_lead_straight_to_their_answer(search, query, target):
    assert search(query)[0].startswith(target)


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("chekpoint", "checkpoint"), ("entorpy bonus", "entropy bonus"), ("relpay", "replay")],
)
def test_a_typo_finds_what_was_meant_and_says_so(search, page, typo, meant):
    assert search(meant) == search(typo) != []
    assert page.locator(".search-summary").inner_text().startswith(f"Showing results for “{meant}")


@pytest.mark.parametrize("word", ["Unity", "Keras", "Docker", "Rust"])
def test_a_real_word_is_not_corrected_to_another(search, page, word):
    search(word)
    assert "Showing results" not in page.locator(".search-summary").inner_text()


ABSENT_TOPICS = ["decision transformer", "world model", "inverse reinforcement learning"]


@pytest.mark.parametrize(
    "query", ["zzyzx", "?!", "zzyzx quux frobnicate policy", "<img src=x>", *ABSENT_TOPICS]
)
def test_a_search_that_finds_nothing_points_to_symptoms(search, page, query):
    search(query)
    summary = page.locator(".search-summary").inner_text()
    assert summary.startswith(("Nothing was found", f"There is no exact match for “{query}”"))
    assert page.locator(".bd-search-container input").input_value() == query
    page.locator(".search-help").get_by_role("link", name="Symptoms").click()
    page.wait_for_url("**/symptoms.html")


@pytest.mark.parametrize("served", [True, False], ids=["http", "file"])
def test_search_works_by_keyboard_and_gives_excerpts(page, address, site, served):
    page.goto(f"{address if served else site.as_uri()}/index.html")
    page.keyboard.press("Control+k")
    page.keyboard.type("V-trace")
    page.keyboard.press("Enter")
    page.wait_for_url("**/search.html?q=V-trace")
    page.wait_for_selector(".results a[href*='tutorials/impala/vtrace.html']")
    page.wait_for_selector(".results mark:has-text('trace')")
    assert page.locator(".search-help").is_hidden()


def test_an_entry_holds_only_its_own_words_and_no_solution():
    inner = "<h2>In</h2><p>b</p><pre>c</pre><details>answer</details>"
    body = f'<section id="top"><h1>Top</h1><p>a</p><section id="in">{inner}</section></section>'
    found = [(one["anchor"], one["title"], one["text"], one["code"]) for one in entries_of(body)]
    assert found == [("top", "Top", "a", ""), ("in", "In", "b", "c")]


def test_the_result_of_a_prediction_is_searched():
    prediction = '<div class="question prediction">Guess.<details>answer</details></div>'
    result = (
        '<div class="cell"><div class="cell-output"><pre>collapsed</pre></div></div><p>Why.</p>'
    )
    (found,) = entries_of(f'<section id="top"><h1>Top</h1>{prediction}{result}</section>')
    assert (found["text"], found["code"]) == ("Guess.Why.", "collapsed")


def test_a_search_term_whose_target_is_gone_is_a_fault():
    pages = {"reference/page": [{"anchor": "top"}, {"anchor": "part"}]}
    terms = {"page": ["a"], "page#part": ["b"], "page#gone": ["c"]}
    assert list(add_terms(pages, terms)) == ["there is no page or anchor 'page#gone'"]
    assert [one["terms"] for one in pages["reference/page"]] == [["a"], ["b"]]
