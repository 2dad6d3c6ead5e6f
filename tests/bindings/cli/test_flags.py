import argparse
import math

import pytest

import samedraw
from samedraw import SamplingParams
from samedraw.cli import flags, main
from samedraw.fields import FIELDS


def parse(*argv):
    parser = argparse.ArgumentParser()
    flags.add_sampling_arguments(parser)
    return SamplingParams.from_dict(flags.given_settings(parser.parse_args(argv)))


@pytest.mark.parametrize("command", ["generate", "explain"])
def test_every_parameter_has_a_flag(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {"--" + name.replace("_", "-") for name in FIELDS} <= set(words)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("top_k", "-1", -1),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("epsilon_cutoff", "3e-4", 3e-4),
        ("stop_token_ids", "7", [7]),
        ("stop_token_ids", "7, 8", [7, 8]),
        ("stop_token_ids", "[7, 8]", [7, 8]),
        ("bad_words_token_ids", "1,2;3", [[1, 2], [3]]),
        ("logit_bias", "1=2.5,3:-inf", {1: 2.5, 3: -math.inf}),
        ("logit_bias", '{"1": -100}', {1: -100}),
        ("filter_order", "llama.cpp", "llama.cpp"),
        ("filter_order", "top_k", ["top_k"]),
        (
            "repetition_detection",
            "max_pattern_size=8,min_count=3",
            {"max_pattern_size": 8, "min_count": 3},
        ),
        ("logits_processors", "math:hypot", [math.hypot]),
    ],
)
def test_a_flags_value_is_read_as_typed(name, typed, value):
    assert parse("--" + name.replace("_", "-"), typed) == SamplingParams(**{name: value})


def test_info_shows_the_librarys_facts(cli):
    assert cli.json("info") == samedraw.info()
    assert samedraw.info()["isa"] in cli.text("info")


def test_an_unknown_command_lists_the_known_ones(cli):
    assert "generate" in cli.error("genrate")
