//! In a path, `$C` is a container's ID, `$U` a UUID and `$_` that UUID as systemd has it.

use super::*;

const CONTAINER: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const UUID: &str = "6f1c2a3b-0d4e-4f56-8a7b-9c0d1e2f3a4b";

fn identity(directory: &mut Directory, path: &str) -> Option<Identity> {
    let path = path.replace("$C", CONTAINER).replace("$U", UUID).replace("$_", &UUID.replace('-', "_"));
    directory.cgroup_created(1, &path, at(0));
    directory.cgroup(1, at(0)).into_inner().as_deref().cloned()
}

fn with_no_runtime(path: &str) -> Option<Identity> {
    identity(&mut Directory::new(), path)
}

/// The pod and the container, when the runtime lists `$C` as `main` of `web`, whose UID is `$U`.
fn with_runtime(path: &str) -> (Option<String>, Option<String>) {
    let mut web = pod("web", 0, Network::Host);
    Arc::make_mut(&mut web.identity).uid = Some(UUID.into());
    web.containers[0].id = CONTAINER.into();
    let mut directory = Directory::new();
    list(&mut directory, 5, &[&web]);
    let identity = identity(&mut directory, path).unwrap();
    (identity.name, identity.container)
}

#[test]
fn containers_of_pods_are_found_under_both_drivers() {
    for path in [
        "kubepods/pod$U/$C",
        "/kubepods/burstable/pod$U/$C/init.scope",
        "kubepods/besteffort/pod$U/crio-$C",
        "kubepods.slice/kubepods-pod$_.slice/cri-containerd-$C.scope",
        "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod$_.slice/crio-$C.scope/container",
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod$_.slice/docker-$C.scope",
        "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod$_.slice/cri-containerd-$C.scope",
        "system.slice/containerd.service/kubepods-burstable-pod$_.slice:cri-containerd:$C",
        "kubepods-pod$_.slice:cri-containerd:$C",
    ] {
        assert_eq!(with_runtime(path), (Some("web".into()), Some("main".into())), "{path}");
        let bare = Identity { uid: Some(UUID.into()), ..Identity::of_kind(Kind::Pod) };
        assert_eq!(with_no_runtime(path), Some(bare), "{path}");
    }
    for path in ["k8s.io/$C", "system.slice/crio-$C.scope", "system.slice:cri-containerd:$C"] {
        assert_eq!(with_runtime(path), (Some("web".into()), Some("main".into())), "{path}");
    }
}

#[test]
fn a_static_pods_uid_is_a_hash() {
    let hash = "9f86d081884c7d659a2feaa0c55ad015";
    for path in [format!("kubepods/pod{hash}/$C"), format!("kubepods.slice/kubepods-pod{hash}.slice")] {
        assert_eq!(with_no_runtime(&path).unwrap().uid.unwrap(), hash);
    }
}

#[test]
fn conmon_is_not_the_container() {
    for path in ["kubepods/pod$U/crio-conmon-$C", "kubepods-pod$_.slice/crio-conmon-$C.scope"] {
        assert_eq!(with_runtime(path), (Some("web".into()), None), "{path}");
    }
    assert_eq!(with_no_runtime("machine.slice/libpod-conmon-$C.scope").unwrap().kind, Kind::Unit);
}

#[test]
fn containers_outside_kubernetes_are_named_by_their_id() {
    let podman_pod = format!("libpod_parent/{}/libpod-$C", id("pod"));
    let nested = format!("system.slice/docker-$C.scope/kubepods/pod$U/{}", id("inner"));
    for (path, runtime) in [
        ("docker/$C", Some("docker")),
        ("system.slice/docker-$C.scope", Some("docker")),
        (&nested, Some("docker")),
        ("machine.slice/libpod-$C.scope/container", Some("podman")),
        (&podman_pod, Some("podman")),
        ("user.slice/user-1000.slice/user@1000.service/user.slice/libpod-$C.scope", Some("podman")),
        ("system.slice/web.service/libpod-payload-$C", Some("podman")),
        ("system.slice/nerdctl-$C.scope", Some("containerd")),
        ("k8s.io/$C", Some("containerd")),
        ("custom-parent/$C", None),
    ] {
        let expected = Identity {
            uid: Some(CONTAINER.into()),
            runtime: runtime.map(Into::into),
            ..Identity::named(Kind::Container, "0123456789ab")
        };
        assert_eq!(with_no_runtime(path), Some(expected), "{path}");
    }
}

#[test]
fn nomad_tasks_are_named_by_allocation_and_task() {
    let expected = Identity {
        uid: Some(UUID.into()),
        container: Some("web.v2".into()),
        runtime: Some("nomad".into()),
        ..Identity::named(Kind::Container, UUID)
    };
    for path in [
        "nomad/$U.web.v2",
        "nomad/$U-web.v2",
        "nomad.slice/$U.web.v2.scope",
        "nomad.slice/share.slice/$U.web.v2.scope",
        "nomad.slice/reserve.slice/$U.web.v2.scope/docker/$C",
    ] {
        assert_eq!(with_no_runtime(path).as_ref(), Some(&expected), "{path}");
    }
}

#[test]
fn the_outermost_unit_is_named_as_systemd_spells_it() {
    for (path, unit) in [
        ("system.slice/ssh.service", "ssh.service"),
        ("system.slice/cups.socket", "cups.socket"),
        ("user.slice/user-0.slice/session-3.scope", "session-3.scope"),
        (r"system.slice/system-fsck.slice/fsck@dev-by\x2duuid.service", r"fsck@dev-by\x2duuid.service"),
        ("user.slice/user-1000.slice/user@1000.service/app.slice/ssh.service", "user@1000.service"),
        ("user.slice/user-1000.slice/user@1000.service/nomad/$U.web", "user@1000.service"),
        (
            "user.slice/user-1000.slice/user@1000.service/containerd.service/kubepods/pod$U",
            "user@1000.service",
        ),
    ] {
        assert_eq!(with_no_runtime(path), Some(Identity::named(Kind::Unit, unit)), "{path}");
    }
}

#[test]
fn the_units_of_a_system_container_are_not_the_nodes() {
    let owner = with_no_runtime("lxc.payload.guest/system.slice/ssh.service").unwrap();
    assert_eq!((owner.kind, owner.name.unwrap()), (Kind::Container, "guest".into()));
}

#[test]
fn other_cgroups_have_no_owner_but_their_processes() {
    let cut_inside_a_letter = format!("nomad/{}é", "a".repeat(35));
    for path in ["", "/", "system.slice", "kubepods/burstable", "kubepods/pod", "podcast", "docker/buildx"] {
        assert_eq!(with_no_runtime(path), None, "{path}");
    }
    assert_eq!(with_no_runtime(&cut_inside_a_letter), None);
}
