delta_net_scan = None
