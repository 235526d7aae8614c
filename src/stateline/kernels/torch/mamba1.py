mamba1_scan = None
