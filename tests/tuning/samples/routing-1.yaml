# A header.
version: 1

# Above a name.
elementwise:  # after a name
  # Above a rule.
  - {when: {function: [power, "a #b"], numel: {min: 262144}}}  # [2 cases, 0.83x to 0.91x stock]
  - {when: {function: [igamma, igammac], numel: {min:
      1024}}}  # computes in float64 [2 cases, 0.28x to 0.56x stock]
nonzero: &always
  - {when: {}}	# keep: host time [9 cases, 0.14x to 1.42x stock]
unique: *always
# Above a list on one line.
cat: [{when: {pieces: {min: 17}}}]  # keeps 17 µs [unmeasured]
# A footer.
