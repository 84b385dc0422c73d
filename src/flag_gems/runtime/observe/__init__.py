"""What users can see of the calls: counters, the call log, observers and warnings."""
