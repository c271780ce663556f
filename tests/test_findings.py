import warnings

import pytest

from dpfast import DpfastWarning
from dpfast.findings import FindingLog, listing


def test_names_read_as_a_sentence():
    wanted = ["", "a", "a and b", "a, b and c", "a, b, c and d", "a, b, c and 2 more"]
    assert [listing("abcde"[:count]) for count in range(6)] == wanted


def test_a_cause_with_many_names_is_one_finding_and_warns_for_new_names_only():
    findings = FindingLog()
    with pytest.warns(DpfastWarning) as caught:  # noqa: PT031
        for names in (["a", "b"], ["b"], ["a", "c"], []):
            findings.warn("lost", "forward assigns {names}.", "Return {it}.", names=names)
    assert [str(warning.message)[16:] for warning in caught] == ["a and b. Return {it}.", "a, b and c. Return {it}."]
    assert list(findings) == findings.warnings() == ["forward assigns a, b and c. Return {it}."]
    findings.forget("lost")
    assert "lost" not in findings


def test_a_warning_that_is_an_error_is_raised_each_time():
    findings = FindingLog()
    findings.note("cause", "Seen.", "Fix.")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(DpfastWarning):
                findings.warn("cause", "Seen.", "Fix.")
    assert findings.warnings() == []
