"""The ops of a decoding step: one new token for each sequence, so each op is bound by reading weights or the cache."""
