import pytest


def test_stages_and_verdicts_match_the_models_distribution(cli, tiny):
    top = tiny.logits(b"Hello")[-1].softmax(dim=0).topk(4)
    first, _, third, fourth = top.indices.tolist()
    watched = ("--token-id", first, "--token-id", third, "--token-id", fourth)
    args = ("explain", tiny.folder, "Hello", "--top-k", 3, "--top-p", 0.001, *watched)
    (got,) = cli.json(*args)
    stages = {stage["name"]: stage for stage in got["stages"]}
    assert stages["top_k"]["num_kept"] == 3
    assert stages["top_k"]["mass"] == pytest.approx(float(top.values[:3].sum()), abs=1e-5)
    assert [token["removed_by"] for token in got["tokens"]] == [None, "top_p", "top_k"]
    shown = cli.text(*args)
    assert "removed by top_k" in shown
    assert "█" * 30 in shown


def test_the_draw_is_the_one_that_generate_makes(cli, tiny):
    args = (tiny.folder, "Hello", "--seed", 4, "--temperature", 3, "--max-tokens", 1)
    drawn = cli.json("explain", *args)[0]["drawn"]
    assert [drawn["token_id"]] == cli.json("generate", *args)[0]["token_ids"]


def test_output_text_counts_as_output(cli, tiny):
    args = ("explain", tiny.folder, "--bad-words", "ab", "--token", "b")
    assert cli.json(*args, "xa")[0]["tokens"][0]["removed_by"] is None
    assert "bad_words" in cli.json(*args, "x", "--output", "a")[0]["tokens"][0]["removed_by"]


def test_an_emptied_row_is_shown(cli, tiny):
    args = ("--allowed-token-ids", 97, "--bad-words", "a")
    assert "Nothing was drawn" in cli.text("explain", tiny.folder, "x", *args)


def test_a_token_must_be_one_token_of_the_vocabulary(cli, tiny):
    assert '2 tokens, not one: "a", "b"' in cli.error("explain", tiny.folder, "x", "--token", "ab")
    assert "token id 258" in cli.error("explain", tiny.folder, "x", "--token-id", 258)
