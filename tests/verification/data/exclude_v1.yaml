# For flag_gems.enable(unused=<this file>), from `flag-gems verify`.
version: 1
exclude:
  - neg  # neg(<bfloat16[5, 8] cpu>): RuntimeError: a kernel wrote outside the tensors that it was given
  - neg_  # neg(<bfloat16[5, 8] cpu>): RuntimeError: a kernel wrote outside the tensors that it was given
