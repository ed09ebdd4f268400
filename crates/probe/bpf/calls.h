// The hooks inside system calls, which tell whose a socket is, what it dialled and when it is closed.
// Cilium clears most of these on the root cgroup, so src/hooks.rs attaches them below it, and the
// packets' hooks must do without them.
#pragma once

#include "dns.h"

#define ALLOW 1

INLINE struct stamp *stamp_of(void *socket)
{
	return sk_storage_get(&stamps, socket, 0, BPF_SK_STORAGE_GET_F_CREATE);
}

#define ANNOUNCED_SLOTS 4096

// The pids of processes that have just made a socket. The agent reads each one's file before it can exit.
struct {
	NUMBER(type, BPF_MAP_TYPE_RINGBUF);
	NUMBER(max_entries, 64 << 10);
} processes SECTION(".maps");

struct {
	NUMBER(type, BPF_MAP_TYPE_ARRAY);
	NUMBER(max_entries, ANNOUNCED_SLOTS);
	TYPE(key, __u32);
	TYPE(value, __u64);
} announced SECTION(".maps");

// Once in a second or so, and again if it has run another program.
INLINE void announce(const struct stamp *stamp)
{
	__u32 name = 0;
	if (!stamp->thread)
		__builtin_memcpy(&name, stamp->comm, sizeof(name));
	__u32 slot = (stamp->pid + stamp->thread * (ANNOUNCED_SLOTS / 2)) % ANNOUNCED_SLOTS;
	__u64 mark = (__u64)stamp->pid << 32 | (__u32)(name + (jiffies64() >> 9));
	__u64 *latest = map_lookup_elem(&announced, &slot);
	if (!latest || *latest == mark)
		return;
	*latest = mark;
	__u32 *pid = ringbuf_reserve(&processes, sizeof(*pid), 0);
	if (pid) {
		*pid = stamp->pid;
		ringbuf_submit(pid, 0);
	}
}

// Only for hooks inside a system call. A packet's hook runs in whichever process it interrupted.
INLINE void sign(struct stamp *stamp, void *context)
{
	__u64 ids = get_current_pid_tgid();
	__u32 pid = ids >> 32, thread = ids, uid = get_current_uid_gid();
	if (stamp->pid == pid && stamp->uid == uid)
		return;
	stamp->pid = pid;
	stamp->uid = uid;
	stamp->netns = get_netns_cookie(context);
	stamp->thread = thread != pid;
	get_current_comm(stamp->comm, sizeof(stamp->comm));
	stamp->slot = 0;
	announce(stamp);
}

SECTION("cgroup/sock_create") int pw_create(struct bpf_sock *socket)
{
	struct stamp *stamp = stamp_of(socket);
	if (!stamp)
		return ALLOW;
	sign(stamp, socket);
	// Stands in for the time of connect() where that has no hook.
	if (socket->type == SOCK_STREAM)
		stamp->connect_ns = ktime_get_ns();
	return ALLOW;
}

SECTION("cgroup/sock_release") int pw_release(struct bpf_sock *socket)
{
	// One without a stamp is older than the agent, which may know it from its survey.
	struct stamp *stamp = stamp_of(socket);
	if (stamp) {
		stamp->released = 1;
		if (stamp->pid && !stamp->used)
			return ALLOW;
	}
	__u32 epoch = current_epoch(), index;
	if (!epoch)
		return ALLOW;

	__u64 cookie = get_socket_cookie(socket);
	__u32 cgroup = stamp ? stamp->cgroup : 0;
	struct row *row = take_page_row(epoch, cgroup, &index);
	if (!row && has_shared_room(epoch, cgroup, TABLE_SHARED)) {
		struct key key = { .cookie = cookie };
		struct row fresh = {};
		row = add_shared_row(epoch, &key, &fresh);
	}
	// The agent notices the full tables, and asks the kernel which sockets remain.
	if (!row)
		return ALLOW;
	row->cookie = cookie;
	row->kind = KIND_RELEASE;
	row->tcp_state = socket->state;
	row->first_ns = row->last_ns = ktime_get_ns();
	return ALLOW;
}

// A cgroup's programs run before its parent's, so this is the address that a load balancer is yet to rewrite.
INLINE void note_dialled(struct stamp *stamp, struct bpf_sock_addr *call, int is_ipv6)
{
	stamp->dialled_port = swap16(call->user_port);
	if (is_ipv6) {
#pragma unroll
		for (int i = 0; i < 4; i++)
			stamp->dialled[i] = call->user_ip6[i];
	} else {
		stamp->dialled[0] = stamp->dialled[1] = 0;
		map_ipv4(stamp->dialled, call->user_ip4);
	}
}

INLINE int on_connect(struct bpf_sock_addr *call, int is_ipv6)
{
	struct stamp *stamp = stamp_of(call->sk);
	if (!stamp)
		return ALLOW;
	sign(stamp, call);
	note_dialled(stamp, call, is_ipv6);
	stamp->asked_dns = call->user_port == swap16(DNS_PORT);
	if (call->type == SOCK_STREAM) {
		stamp->role = MARK_CONNECTED;
		stamp->connect_ns = ktime_get_ns();
		// A socket can be connected again, to somewhere else.
		stamp->slot = 0;
	}
	return ALLOW;
}

// accept() asks for the peer's name, and so moves a connection to the pre-forked worker that took it.
INLINE int on_getpeername(struct bpf_sock_addr *call, int is_ipv6 __attribute__((unused)))
{
	struct stamp *stamp = stamp_of(call->sk);
	if (stamp)
		sign(stamp, call);
	return ALLOW;
}

// Tells which of the processes that share a socket speaks to which peer.
INLINE int on_sendto(struct bpf_sock_addr *call, int is_ipv6)
{
	struct stamp *stamp = stamp_of(call->sk);
	if (!stamp)
		return ALLOW;
	sign(stamp, call);
	if (call->user_port == swap16(DNS_PORT))
		stamp->asked_dns = 1;
	if (call->sk->dst_port)
		return ALLOW;
	// With several threads at one socket, the next packet may not be this call's.
	__u32 thread = get_current_pid_tgid();
	stamp->sender = !stamp->sender || stamp->sender == thread ? thread : SEVERAL_SENDERS;
	if (stamp->sender == thread)
		note_dialled(stamp, call, is_ipv6);
	else
		stamp->dialled_port = 0;
	return ALLOW;
}

#define HOOK(name, handler, is_ipv6)                                                               \
	SECTION("cgroup/" #name) int pw_##name(struct bpf_sock_addr *call)                         \
	{                                                                                          \
		return handler(call, is_ipv6);                                                     \
	}

HOOK(connect4, on_connect, 0)
HOOK(connect6, on_connect, 1)
HOOK(getpeername4, on_getpeername, 0)
HOOK(getpeername6, on_getpeername, 1)
HOOK(sendmsg4, on_sendto, 0)
HOOK(sendmsg6, on_sendto, 1)
