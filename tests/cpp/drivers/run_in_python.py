"""Runs the cases of driver_test.cpp on a driver that Python registers: run_in_python.py LIBRARY DRIVER PLANS"""

import ctypes
import os
import sys

import trtcore  # noqa: F401

os.environ["TRTCORE_CACHE_BYTES"] = "0"
library, driver, plans = sys.argv[1:]
sys.exit(ctypes.CDLL(library).run_driver_cases(driver.encode(), os.fsencode(plans)))
