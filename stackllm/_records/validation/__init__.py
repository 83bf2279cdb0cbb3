"""The machinery behind `Schema`: JSON Schema on one side, Python types on the other."""
