// Sends connections for FROM_IP:FROM_PORT to TO_IP:TO_PORT. Each is defined in network byte order.
#include <linux/bpf.h>

__attribute__((section("cgroup/connect4"), used)) int rewrite(struct bpf_sock_addr *call)
{
	if (call->user_ip4 == FROM_IP && call->user_port == FROM_PORT) {
		call->user_ip4 = TO_IP;
		call->user_port = TO_PORT;
	}
	return 1;
}

__attribute__((section("license"), used)) char LICENSE[] = "Apache-2.0";
