use podwire_lab::CgroupView;

use super::*;

fn names(identity: Option<Identity>) -> String {
    let Identity { namespace, name, container, .. } = identity.unwrap();
    [namespace, name, container].into_iter().flatten().collect::<Vec<_>>().join("/")
}

#[test]
fn pods_are_named_by_cgroup_and_by_both_addresses() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().cgroups(CgroupView::Hybrid).start();
    let cart = node.pod("shop", "cart").label("app", "cart").container("server").start();
    let watched = Watched::start(&node);
    let bare = node.pod("shop", "bare").no_cgroup_parent().start();
    let host = node.pod("system", "proxy").host_network().start();

    let owner = watched.owner(inode(cart.cgroup_dir())).unwrap();
    assert_eq!((owner.kind, owner.uid.as_deref()), (Kind::Pod, Some(cart.uid())));
    assert_eq!(owner.labels, [("app", "cart")].into_iter().collect());
    let owners = [&cart, &bare, &host].map(|pod| names(watched.owner(inode(pod.cgroup_dir()))));
    assert_eq!(owners, ["shop/cart/server", "shop/bare/main", "system/proxy/main"]);
    let pause = cart.cgroup_dir().with_file_name(cart.sandbox_id());
    assert_eq!(names(watched.owner(inode(pause))), "shop/cart");

    assert_eq!(watched.holder(cart.ipv4(), now()).unwrap(), "cart");
    assert_eq!(watched.holder(bare.ipv6(), now()).unwrap(), "bare");
    assert_eq!(watched.holder(node.ipv4(), now()), None);
    let sources = watched.directory.read().sources();
    assert!(sources.iter().all(|source| source.health == Health::Ok), "{sources:?}");
    assert!(sources[1].detail.starts_with("containerd "), "{sources:?}");
    assert_eq!(watched.directory.read().pods(), 3);

    let blind = Watched::with_cgroups(&node, node.in_cgroup("private").cgroup_dir());
    wait_until("the diagnosis", || blind.directory.read().sources()[0].health == Health::Degraded);
}

#[test]
fn a_reused_address_names_each_pod_for_its_own_time() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().pod_addresses(1).start();
    let watched = Watched::start(&node);
    let old = node.pod("shop", "old").start();
    let earlier = now();
    assert_eq!(watched.holder(old.ipv4(), earlier).unwrap(), "old");
    old.crash();
    // Until one listing lacks the old pod, a time is honestly nobody's for sure.
    watched.runtime.block_on(watched.directory.refreshed(patience())).unwrap();
    let new = node.pod("shop", "new").start();
    assert_eq!(new.ipv4(), old.ipv4());
    assert_eq!(watched.holder(new.ipv4(), now()).unwrap(), "new");
    assert_eq!(watched.holder(new.ipv4(), earlier).unwrap(), "old");
}

#[test]
fn a_pod_that_lives_one_second_is_learnt_though_nobody_asks() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let watched = Watched::start(&node);
    let lives = ["one", "two", "three"].map(|name| {
        let pod = node.pod("jobs", name).start();
        let life = (name, inode(pod.cgroup_dir()), pod.ipv4(), now());
        pod.exec(&["sleep", "1"]);
        pod.remove();
        life
    });
    for (name, cgroup, ip, at) in lives {
        assert_eq!(names(watched.owner(cgroup)), format!("jobs/{name}/main"));
        assert_eq!(watched.holder(ip, at).unwrap(), name);
    }
}

#[test]
fn known_owners_are_answered_while_the_runtime_hangs_and_new_ones_after_its_restart() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let cart = node.pod("shop", "cart").start();
    let watched = Watched::start(&node);
    assert_eq!(watched.holder(cart.ipv4(), now()).unwrap(), "cart");

    node.runtime().freeze();
    let error = watched.runtime.block_on(watched.directory.refreshed(patience())).unwrap_err();
    assert!(error.problem().contains("containerd.sock did not answer"), "{error}");
    assert_eq!(watched.holder(cart.ipv4(), now()).unwrap(), "cart");
    assert_eq!(names(watched.owner(inode(cart.cgroup_dir()))), "shop/cart/main");
    assert_eq!(watched.directory.read().holder(node.ipv4().into(), now()), Naming::Pending(None));

    node.runtime().restart();
    let web = node.pod("shop", "web").start();
    assert_eq!(watched.holder(web.ipv4(), now()).unwrap(), "web");
    assert_eq!(watched.holder(cart.ipv6(), now()).unwrap(), "cart");
}

#[test]
fn a_containerd_without_its_cri_counts_as_no_runtime() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().start();
    let config = "version = 2\n\
        disabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt', \
        'io.containerd.snapshotter.v1.aufs']";
    std::fs::write(node.path("/run/docker.toml"), config).unwrap();
    let _containerd = node.spawn("containerd", &["--config", "/run/docker.toml"]);
    let watched = Watched::start(&node);
    wait_until("the diagnosis", || watched.directory.read().sources()[1].detail.contains("not serve CRI v1"));
    assert_eq!(watched.directory.read().holder(node.ipv4().into(), now()), Naming::Settled(None));
}
