# The interpreter is there to show and test the kernels, so it runs them whatever their speed.
# With ARCH it takes that architecture's wins.yaml instead, and so makes that GPU's choice.
version: 2

all:
  - {when: {}}
