"""Keeps the tables of docs/migrating.md and the code from drifting apart."""

import argparse
import functools
import inspect
import re
from pathlib import Path

import pytest

from trtcore import compat
from trtcore._cli import flags
from trtcore._cli.trtexec import parser, rules
from trtcore.compat import _rules, _settings

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")
TABLES = [[row[2:-2].split(" | ") for row in table.splitlines()[2:]] for table in re.findall(r"(?m)(?:^\|.*\n)+", PAGE)]
FUNCTIONS, NAMES, WORKING_SETTINGS, SETTINGS, ENGINE_SETTINGS, WORKING_FLAGS, FLAGS = TABLES


def names_in(*rows):
    return [name for row in rows for name in re.findall("`(.*?)`", row[0])]


def flags_of(*adders):
    made = argparse.ArgumentParser()
    for add in adders:
        add(made)
    return set(made._option_string_actions)


@pytest.mark.parametrize(
    ("table", "listed"),
    [
        (NAMES, _rules.NAMES),
        (SETTINGS, _rules.SETTINGS),
        (ENGINE_SETTINGS, _rules.ENGINE_SETTINGS),
        (FLAGS, rules.RULES),
    ],
    ids=["names", "settings", "engine_settings", "flags"],
)
def test_a_table_repeats_its_rules(table, listed):
    assert [(names_in(row), row[1], row[2].lower()) for row in table] == [
        (x.names.split(), "Refused" if x.instead else "No effect", f"{x.reason}. {x.instead}".strip().lower())
        for x in listed
    ]
    assert len(set(names_in(*table))) == len(names_in(*table))


def test_the_flags_that_work_are_the_parsers():
    taken, written = flags_of(parser.add_flags), set(names_in(*WORKING_FLAGS))
    own = flags_of(flags.add_inputs, flags.add_compiling, flags.add_timing, flags.add_reporting)
    assert {each for each in taken if each not in own or each != each.lower()} <= written <= taken
    assert taken.isdisjoint(each.partition("=")[0] for each in names_in(*FLAGS))


def test_the_settings_that_work_are_those_that_are_read():
    arguments = set(inspect.signature(compat.compile).parameters) - {"module", "settings"}
    assert set(names_in(*WORKING_SETTINGS)) == {
        *arguments,
        *_settings.TRANSLATED.split(),
        "device",
        "optimization_level",
    }
    assert set(names_in(*WORKING_SETTINGS)).isdisjoint(names_in(*SETTINGS))


def test_the_functions_are_those_of_the_package():
    def public(module, prefix):
        for name in module.__all__:
            if not inspect.ismodule(member := getattr(module, name)):
                yield prefix + name
            elif not prefix:
                yield from public(member, f"{name}.")

    assert set(names_in(*FUNCTIONS)) == set(public(compat, ""))
    for name in names_in(*NAMES):
        assert isinstance(functools.reduce(getattr, name.split("."), compat), _rules.StandIn)
