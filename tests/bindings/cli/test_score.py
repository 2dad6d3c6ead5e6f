import math

import pytest
import torch


def logprobs_of(tiny, text, temperature=1):
    ids = torch.tensor(list(text.encode()))
    rows = (tiny.logits(ids.tolist())[:-1] / temperature).log_softmax(dim=1)
    return rows.gather(1, ids[1:, None]).flatten().tolist()


@pytest.mark.parametrize(
    ("text", "temperature"), [("Hello", 2), ("A long text. " * 42, 1)], ids=range(2)
)
def test_logprobs_and_perplexity_are_the_models(cli, tiny, text, temperature):
    (got,) = cli.json("score", tiny.folder, text, "--top", 2, "--temperature", temperature)
    expected = logprobs_of(tiny, text, temperature)
    assert got["logprobs"][0] is None
    assert [entry["logprob"] for entry in got["logprobs"][1:]] == pytest.approx(expected, abs=1e-3)
    assert got["perplexity"] == pytest.approx(math.exp(-sum(expected) / len(expected)), rel=1e-4)
    assert len(got["logprobs"][1]["top"]) == 2


def test_the_table_ends_with_the_perplexity(cli, tiny):
    perplexity = cli.json("score", tiny.folder, "Hello")[0]["perplexity"]
    assert f"perplexity {perplexity:.6g} over 4 tokens" in cli.text("score", tiny.folder, "Hello")


def test_one_token_has_no_perplexity(cli, tiny):
    assert cli.json("score", tiny.folder, "a")[0]["perplexity"] is None
    assert "one token" in cli.text("score", tiny.folder, "a")


def test_a_label_scores_all_of_its_tokens(cli, tiny):
    labels = ("--label", "yes", "--label", "no", "--label", "?")
    (got,) = cli.json("score", tiny.folder, "Q:", *labels)
    expected = [sum(logprobs_of(tiny, "Q:" + label)[1:]) for label in labels[1::2]]
    assert [label["logprob"] for label in got["labels"]] == pytest.approx(expected, abs=1e-3)
    shares = torch.tensor(expected).softmax(dim=0).tolist()
    assert [label["share"] for label in got["labels"]] == pytest.approx(shares, rel=1e-2)
    assert "among labels" in cli.text("score", tiny.folder, "Q:", *labels)


def test_a_reward_is_the_raw_logit_of_token_zero(cli, tiny):
    (got,) = cli.json("score", tiny.folder, "Good", "--label-id", 0, "--temperature", 3)
    assert got["labels"][0]["logit"] == pytest.approx(float(tiny.logits(b"Good")[-1, 0]), abs=1e-4)


def test_a_classifier_shows_the_logits_of_its_own_head(cli, tiny_classifier):
    (got,) = cli.json("score", tiny_classifier.folder, "Good")
    expected = tiny_classifier.logits(b"Good").tolist()
    assert [label["logit"] for label in got["labels"]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--label", ""], "has no tokens"),
        (["--label-id", 258], "--label-id 258"),
        (["--temperature", -1], "temperature"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(cli, tiny, args, message):
    assert message in cli.error("score", tiny.folder, "text", *args)
