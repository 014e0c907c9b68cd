"""A pytest plugin. Under CI=true a skipped test fails, unless it needs what no installation can supply."""

import os

import pytest

ALLOWED = ("needs a GPU", "needs trained Qwen weights", "needs a machine")


def fail_if_skipped(report):
    if os.environ.get("CI") != "true" or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if not reason.startswith(ALLOWED):
        report.outcome, report.longrepr = "failed", f"Under CI=true this may not be skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))
