"""Benchmarks beside nn.DataParallel and DDP. They run from a checkout, and are not part of the installed package."""
