"""The warp-specialized matmul, in Gluon. Start with `kernel`; `plan` and `launch` are its host side."""
