// The little that the programs need from the kernel. They use only its stable interface, so one
// object loads on every kernel, with or without BTF.
#pragma once

#include <linux/bpf.h>

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

// A map is declared as a struct whose BTF spells out its properties.
#define NUMBER(property, value) int(*property)[value]
#define TYPE(property, type) typeof(type) *property

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define swap16(x) __builtin_bswap16(x)
#define swap32(x) __builtin_bswap32(x)
#else
#define swap16(x) (x)
#define swap32(x) (x)
#endif

enum { AF_INET = 2 };
enum { SOCK_STREAM = 1, SOCK_RAW = 3 };
enum { ETH_P_IP = 0x0800, ETH_P_IPV6 = 0x86dd };
enum { IPPROTO_TCP = 6, IPPROTO_UDP = 17 };

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;
static long (*const map_update_elem)(void *map, const void *key, const void *value,
				     __u64 flags) = (void *)BPF_FUNC_map_update_elem;
static void *(*const sk_storage_get)(void *map, void *socket, void *value,
				     __u64 flags) = (void *)BPF_FUNC_sk_storage_get;
static struct bpf_sock *(*const sk_fullsock)(struct bpf_sock *socket) = (void *)BPF_FUNC_sk_fullsock;
static struct bpf_tcp_sock *(*const tcp_sock)(struct bpf_sock *socket) = (void *)BPF_FUNC_tcp_sock;
static __u64 (*const get_current_uid_gid)(void) = (void *)BPF_FUNC_get_current_uid_gid;
static __u64 (*const get_socket_cookie)(void *context) = (void *)BPF_FUNC_get_socket_cookie;
static __u64 (*const get_netns_cookie)(void *context) = (void *)BPF_FUNC_get_netns_cookie;
static __u64 (*const skb_cgroup_id)(struct __sk_buff *skb) = (void *)BPF_FUNC_skb_cgroup_id;
static __u64 (*const get_current_pid_tgid)(void) = (void *)BPF_FUNC_get_current_pid_tgid;
static long (*const get_current_comm)(void *name, __u32 size) = (void *)BPF_FUNC_get_current_comm;
static long (*const skb_load_bytes)(const void *skb, __u32 offset, void *to,
				    __u64 length) = (void *)BPF_FUNC_skb_load_bytes;
static void *(*const ringbuf_reserve)(void *ring, __u64 size, __u64 flags) = (void *)BPF_FUNC_ringbuf_reserve;
static void (*const ringbuf_submit)(void *item, __u64 flags) = (void *)BPF_FUNC_ringbuf_submit;
static __u64 (*const ringbuf_query)(void *ring, __u64 what) = (void *)BPF_FUNC_ringbuf_query;
static __u64 (*const ktime_get_ns)(void) = (void *)BPF_FUNC_ktime_get_ns;
static __u64 (*const jiffies64)(void) = (void *)BPF_FUNC_jiffies64;
static long (*const spin_lock)(struct bpf_spin_lock *lock) = (void *)BPF_FUNC_spin_lock;
static long (*const spin_unlock)(struct bpf_spin_lock *lock) = (void *)BPF_FUNC_spin_unlock;

// Keeps the code of the usual packet together.
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

// Keeps the compiler from merging or moving accesses in ways that the verifier refuses.
#define barrier() asm volatile("" ::: "memory")
#define opaque(value) asm volatile("" : "+r"(value))
