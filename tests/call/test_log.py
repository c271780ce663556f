"""The debug log says how each call ran."""

import logging

import pytest

from tests.oracle import Function, linear, randn, wrap


def logged(caplog, module, calls):
    model = wrap(module, 2)
    with caplog.at_level(logging.DEBUG, logger="dpfast"):
        for _ in range(calls):
            model(randn(4, 4))
    return [record.getMessage() for record in caplog.records if record.name == "dpfast"]


@pytest.mark.cuda
def test_each_call_has_a_line_and_so_has_each_send_of_weights(caplog):
    sent, *calls = logged(caplog, linear(), 3)
    assert sent == "Sending weights, of 2 in all: {'lane 1': 2}"
    assert [line.rpartition(", ")[2] for line in calls] == ["watched", "on replicas", "followed"]
    assert all(line.startswith("Linear.forward: rows 2 on cuda:") for line in calls)


def test_a_call_that_runs_once_gives_its_reason(caplog):
    *_, line = logged(caplog, Function(lambda _, x: x - x.mean(0)), 1)
    assert "ran once, since" in line
    assert "test_log.py" in line
