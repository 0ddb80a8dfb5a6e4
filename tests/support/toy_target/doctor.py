from mqa_deploy.doctor.abilities import Ability
from mqa_deploy.doctor.results import PASSED, CheckResult


def abilities():
    return [Ability("Run toy engines", lambda: "zlib", "")]


def self_test(folder, progress):
    yield CheckResult("toy", "is asked", PASSED, "")
