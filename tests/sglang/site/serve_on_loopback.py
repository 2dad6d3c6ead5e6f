"""`sglang serve`, with every socket on loopback. Each of its processes imports this module anew."""

import os

import cpu_seeds
import cpu_speculation
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.utils import network

_addresses = network._get_addrinfos_for_bind
# SGLang holds the ports that it has picked open on every interface, and so would a TCPStore.
network._get_addrinfos_for_bind = lambda host=None, port=0: _addresses("127.0.0.1", port)
bootstrap._resolve_dist_init_method = lambda dist_port: (
    f"file://{os.environ['SAMEDRAW_TEST_FOLDER']}/store-{dist_port}"
)
# Data-parallel attention asks every CPU backend for this, and only the compiled ones have it.
TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _self: 1
cpu_seeds.install()
cpu_speculation.install()

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
