# For every AMD GPU, where its architecture has no rule. Reasoned, not measured. See docs/tuning.md.
version: 2

# Each stage after the first takes a buffer, and most of these GPUs have 64 KB of shared memory.
matmul: &two_stages [{use: {num_stages: 2}}]
grouped_mm: *two_stages
scaled_matmul: *two_stages
conv: *two_stages
conv_filter_grad: *two_stages
attention_forward: &one_stage [{use: {num_stages: 1}}]
attention_backward_queries: *one_stage
attention_backward_keys: *one_stage
attention_packed: *one_stage
attention_decode: *one_stage
matmul_projection: *two_stages
scaled_matmul_skinny: *two_stages
weight_only_experts: *two_stages
