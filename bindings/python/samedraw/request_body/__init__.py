"""Reads other engines' request bodies and generation configs, for `SamplingParams.from_dict`.

`names` lists every known field, `layers` merges bodies, and `translate` turns the result into
samedraw's fields.
"""
