"""The fault campaign: `python -m offsets.testing.campaign`. docs/testing.md describes it."""
