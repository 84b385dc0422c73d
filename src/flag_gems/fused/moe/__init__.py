"""Mixture of experts (MoE): routing, sorting tokens by expert, and the experts' MLPs."""
