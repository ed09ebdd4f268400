use podwire_model::{Health, SourceStatus};

use super::*;

#[test]
fn an_unseen_cgroup_waits_for_a_scan_made_after_it_was_in_use() {
    let mut directory = Directory::new();
    directory.cgroups_scanned(at(9), [(1, "")]);
    assert_eq!([1, 2].map(|id| owner(&directory, id, 10)), ["none", "unknown?"]);
    directory.cgroups_scanned(at(11), [(1, "")]);
    assert_eq!(owner(&directory, 2, 10), "unknown");
}

#[test]
fn with_no_cgroup_tree_nothing_waits_for_a_scan() {
    let mut directory = Directory::new();
    directory.set_cgroup_status(SourceStatus::unavailable("cgroups", "none", "mount it"));
    assert_eq!(owner(&directory, 2, 10), "unknown");
}

#[test]
fn a_removed_cgroup_is_remembered_for_ten_minutes() {
    let mut directory = Directory::new();
    directory.cgroups_scanned(at(0), [(1, "a.service"), (2, "b.service"), (3, "c.service")]);
    directory.cgroup_removed(1, at(1));
    directory.cgroups_scanned(at(2), [(3, "c.service")]);
    directory.tick(at(600));
    assert_eq!([1, 2, 3].map(|id| owner(&directory, id, 0)), ["a.service", "b.service", "c.service"]);
    directory.tick(at(610));
    assert_eq!([1, 2, 3].map(|id| owner(&directory, id, 0)), ["unknown", "unknown", "c.service"]);
}

#[test]
fn a_container_that_the_runtime_never_lists_settles_on_what_is_known_of_its_pod() {
    let mut directory = Directory::new();
    let web = Pod { containers: Vec::new(), ..pod_at(A, "web", 0) };
    directory.cgroups_scanned(at(10), [(1, &*main_cgroup("web")), (2, &*main_cgroup("ghost"))]);
    list(&mut directory, 11, &[&web]);
    assert_eq!([1, 2].map(|id| owner(&directory, id, 10)), ["web?", "uid-ghost?"]);
    list(&mut directory, 13, &[&web]);
    assert_eq!([1, 2].map(|id| owner(&directory, id, 20)), ["web", "uid-ghost"]);
}

#[test]
fn only_pods_wait_for_a_runtime_that_is_down() {
    let mut directory = Directory::new();
    directory.listing_failed();
    let docker = format!("docker/{}", id("abcdef"));
    directory.cgroups_scanned(at(0), [(1, &*main_cgroup("web")), (2, &docker), (3, "a.service")]);
    assert_eq!([1, 2, 3].map(|id| owner(&directory, id, 60)), ["uid-web?", "616263646566", "a.service"]);
}

#[test]
fn a_tenant_cannot_pose_as_another_pod() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "bank", 0), &pod_at(B, "tenant", 0)]);
    let (bank, container) = (main_cgroup("bank"), id("bank/main"));
    for (cgroup, below) in (1..).zip([bank, format!("k8s.io/{container}"), format!("crio-{container}.scope")])
    {
        directory.cgroup_created(cgroup, &format!("{}/{below}", main_cgroup("tenant")), at(10));
        assert_eq!(owner(&directory, cgroup, 10), "tenant/main");
        for (offset, unit) in [(10, "user.slice/user-1000.slice/user@1000.service"), (20, "ci.service")] {
            directory.cgroup_created(cgroup + offset, &format!("{unit}/{below}"), at(10));
            let Naming::Settled(Some(owner)) = directory.cgroup(cgroup + offset, at(10)) else { panic!() };
            assert_ne!(owner.kind, Kind::Pod, "{unit}/{below}");
        }
    }
}

#[test]
fn every_look_up_shares_one_identity_across_listings() {
    let mut directory = Directory::new();
    directory.cgroup_created(1, &main_cgroup("web"), at(0));
    let mut look_up = |time| {
        list(&mut directory, time, &[&pod_at(A, "web", 0)]);
        [directory.cgroup(1, at(0)), directory.holder(A, at(0))].map(|naming| naming.into_inner().unwrap())
    };
    let (first, second) = (look_up(1), look_up(2));
    assert!(Arc::ptr_eq(&first[0], &second[0]) && Arc::ptr_eq(&first[1], &second[1]));
}

#[test]
fn running_containers_that_have_no_cgroup_in_the_tree_are_diagnosed() {
    let mut directory = Directory::new();
    directory.cgroups_scanned(at(0), [(1, "")]);
    list(&mut directory, 1, &[&pod_at(A, "web", 0), &pod_at(B, "db", 0)]);
    let status = directory.sources().remove(0);
    assert_eq!((&*status.name, status.health), ("cgroups", Health::Degraded));
    assert!(status.fix.unwrap().contains("--cgroup"));
    directory.cgroup_created(2, &main_cgroup("web"), at(2));
    assert_eq!(directory.sources()[0].health, Health::Ok);
}
