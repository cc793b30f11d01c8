"""Rows that go wrong. Each row's process imports this, so it must stay light."""

import os
import time


def dies(*_):
    os._exit(1)


def hangs(*_):
    time.sleep(600)


def passes(*_):
    return {"status": "passed", "checks": [], "parts": {}, "findings": []}
