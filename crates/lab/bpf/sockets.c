// Services at connect() and sendmsg(). No packet ever carries a Service's address, and no workload sees a backend's.
#include "common.h"

HELPER(__u64, get_socket_cookie, void *context);

struct choice {
	__u64 socket;
	struct end backend;
	__u32 zero;
};

// The Service that each backend stands for, on each socket.
MAP(choices, LRU_HASH, sizeof(struct choice), sizeof(struct end), MOST_CONNECTIONS, 0);

// The kernel refuses the wider accesses that the compiler would merge these into.
typedef volatile struct bpf_sock_addr call_t;

INLINE struct end read_end(call_t *call, int is_ipv6)
{
	struct end end = { .port = call->user_port };
	if (is_ipv6) {
		end.address[0] = call->user_ip6[0];
		end.address[1] = call->user_ip6[1];
		end.address[2] = call->user_ip6[2];
		end.address[3] = call->user_ip6[3];
	} else {
		end.address[2] = MAPPED;
		end.address[3] = call->user_ip4;
	}
	return end;
}

INLINE void write_end(call_t *call, int is_ipv6, const struct end *end)
{
	call->user_port = end->port;
	if (is_ipv6) {
		call->user_ip6[0] = end->address[0];
		call->user_ip6[1] = end->address[1];
		call->user_ip6[2] = end->address[2];
		call->user_ip6[3] = end->address[3];
	} else {
		call->user_ip4 = end->address[3];
	}
}

INLINE void to_backend(call_t *call, int is_ipv6)
{
	struct end dialled = read_end(call, is_ipv6);
	struct choice choice = { .socket = get_socket_cookie((void *)call) };
	// By a hash of the socket, so that all of its datagrams go the same way.
	struct end *backend = pick_backend(&dialled, choice.socket * 0x9e3779b97f4a7c15 >> 40);
	if (!backend)
		return;
	choice.backend = *backend;
	map_update_elem(choices, &choice, &dialled, BPF_ANY);
	write_end(call, is_ipv6, backend);
}

INLINE void to_service(call_t *call, int is_ipv6)
{
	struct choice choice = { .socket = get_socket_cookie((void *)call), .backend = read_end(call, is_ipv6) };
	struct end *dialled = map_lookup_elem(choices, &choice);
	if (dialled)
		write_end(call, is_ipv6, dialled);
}

#define HOOK(name, translate, is_ipv6)                          \
	SECTION("cgroup/" #name) int name(struct bpf_sock_addr *call) \
	{                                                       \
		translate(call, is_ipv6);                       \
		return 1;                                       \
	}

HOOK(connect4, to_backend, 0)
HOOK(connect6, to_backend, 1)
HOOK(sendmsg4, to_backend, 0)
HOOK(sendmsg6, to_backend, 1)
HOOK(recvmsg4, to_service, 0)
HOOK(recvmsg6, to_service, 1)
HOOK(getpeername4, to_service, 0)
HOOK(getpeername6, to_service, 1)
