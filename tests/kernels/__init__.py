"""Tests of the extension itself. They need no torch, so that tests/toolchain can run them on other builds."""
