from tests.support.suites.replay import TestReplay

__all__ = ["TestReplay"]
