# Matmul, convolution and attention were measured on an H100. routing.yaml has the classes that lose.
version: 2

all:
  - {when: {}}
