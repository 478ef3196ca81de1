"""Tests of the extension itself. They need numpy but not torch, so that they start quickly under a sanitizer."""
