"""The guard that lets fused code stand in for a stock block, and the steps that fused code is made of."""
