use super::*;

#[test]
fn with_no_runtime_nobody_holds_an_address_and_nothing_waits() {
    let mut directory = Directory::new();
    assert_eq!(holder(&directory, A, 0), "none");
    directory.listing_failed();
    assert_eq!(holder(&directory, A, 0), "none?");
    directory.no_runtime();
    assert_eq!(holder(&directory, A, 0), "none");
}

#[test]
fn a_runtime_that_once_answered_is_never_taken_for_absent() {
    let mut directory = Directory::new();
    list(&mut directory, 0, &[]);
    directory.no_runtime();
    assert_eq!(holder(&directory, A, 1), "none?");
}

#[test]
fn hits_and_misses_wait_for_a_listing_that_began_after_them() {
    let mut directory = Directory::new();
    let pods = vec![pod_at(A, "web", 5)];
    directory.listed(&Listing { began: at(10), ended: at(12), pods });
    assert_eq!([4, 5, 10, 11].map(|time| holder(&directory, A, time)), ["none", "web", "web", "web?"]);
    assert_eq!([10, 11].map(|time| holder(&directory, B, time)), ["none", "none?"]);
    assert_eq!(holder(&directory, "::ffff:10.244.1.2".parse().unwrap(), 10), "web");
}

#[test]
fn a_reused_address_keeps_the_old_name_for_old_times_and_gets_the_new_for_new() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "old", 0)]);
    list(&mut directory, 14, &[&pod("old", 0, Network::Stopped), &pod_at(A, "new", 12)]);
    assert_eq!([10, 11, 12, 14].map(|time| holder(&directory, A, time)), ["old", "old", "unknown", "new"]);
    assert_eq!(directory.pods(), 1);
}

#[test]
fn a_sandbox_that_waited_for_its_address_gets_none_of_its_predecessors_time() {
    let mut directory = Directory::new();
    list(&mut directory, 100, &[&pod_at(A, "old", 0), &pod_at(B, "early", 0)]);
    list(&mut directory, 102, &[&pod_at(A, "slow", 20)]);
    list(&mut directory, 104, &[&pod_at(A, "slow", 20), &pod_at(B, "slower", 20)]);
    let holders = |ip| [50, 100, 101, 102].map(|time| holder(&directory, ip, time));
    assert_eq!(holders(A), ["old", "old", "unknown", "slow"]);
    assert_eq!(holders(B), ["early", "early", "early", "slower"]);
}

#[test]
fn a_pod_that_was_seen_gone_holds_nothing() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "web", 0)]);
    list(&mut directory, 12, &[]);
    assert_eq!([11, 12, 13].map(|time| holder(&directory, A, time)), ["web", "none", "none?"]);
}

#[test]
fn two_holders_at_once_are_unknown() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "one", 0), &pod_at(A, "two", 5)]);
    assert_eq!([4, 5, 11].map(|time| holder(&directory, A, time)), ["one", "unknown", "unknown?"]);
    list(&mut directory, 12, &[]);
    assert_eq!(holder(&directory, A, 11), "unknown");
}

#[test]
fn a_pod_that_went_while_the_runtime_was_down_is_not_named_for_that_time() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "dead", 0), &pod_at(B, "alive", 0)]);
    directory.listing_failed();
    list(&mut directory, 70, &[&pod_at(A, "next", 60), &pod_at(B, "alive", 0)]);
    assert_eq!(
        [10, 11, 60, 70].map(|time| holder(&directory, A, time)),
        ["dead", "unknown", "unknown", "next"]
    );
    assert_eq!(holder(&directory, B, 30), "alive");
}

#[test]
fn while_the_runtime_is_down_a_hit_stands_as_long_as_a_container_of_the_pod_has_a_cgroup() {
    let mut directory = Directory::new();
    directory.cgroup_created(1, "kubepods/poduid-web", at(0));
    directory.cgroup_created(2, &main_cgroup("web"), at(0));
    list(&mut directory, 10, &[&pod_at(A, "web", 0)]);
    directory.listing_failed();
    assert_eq!([A, B].map(|ip| holder(&directory, ip, 60)), ["web", "none?"]);
    directory.cgroup_removed(2, at(61));
    assert_eq!(holder(&directory, A, 62), "web?");
    assert_eq!(owner(&directory, 2, 62), "web/main");
}

#[test]
fn a_cgroup_that_cri_o_keeps_after_a_stop_does_not_show_that_the_pod_runs() {
    let (sandbox, main) = (id("web"), id("web/main"));
    for (path, expected) in [
        (format!("kubepods-poduid_web.slice/crio-{main}.scope/container"), "web"),
        (format!("kubepods-poduid_web.slice/crio-{sandbox}"), "web?"),
        (format!("kubepods/poduid-web/crio-{main}"), "web?"),
        (format!("crio/crio-{main}"), "web?"),
    ] {
        let mut directory = Directory::new();
        directory.cgroup_created(1, &path, at(0));
        list(&mut directory, 10, &[&pod_at(A, "web", 0)]);
        directory.listing_failed();
        assert_eq!(holder(&directory, A, 60), expected, "{path}");
    }
}

#[test]
fn a_miss_waits_a_short_while_for_a_pod_whose_addresses_are_unknown() {
    let mut directory = Directory::new();
    let (known, late) = (pod_at(A, "known", 0), pod("late", 9, Network::Unknown));
    list(&mut directory, 10, &[&known, &late]);
    assert_eq!([8, 10].map(|time| holder(&directory, B, time)), ["none", "none?"]);
    assert_eq!(holder(&directory, A, 10), "known");
    list(&mut directory, 15, &[&known, &late]);
    assert_eq!(holder(&directory, B, 10), "none");
    list(&mut directory, 17, &[&known, &pod_at(B, "late", 9)]);
    assert_eq!(holder(&directory, B, 10), "late");
}

#[test]
fn a_dying_pod_is_not_settled_on_while_a_possible_successor_has_no_known_address() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "old", 0)]);
    list(&mut directory, 12, &[&pod("new", 11, Network::Unknown)]);
    assert_eq!(holder(&directory, A, 11), "old?");
}

#[test]
fn a_pod_left_out_of_one_listing_does_not_contest_its_own_address() {
    let (mut directory, web) = (Directory::new(), pod_at(A, "web", 0));
    list(&mut directory, 10, &[&web]);
    list(&mut directory, 12, &[]);
    list(&mut directory, 14, &[&web]);
    assert_eq!([5, 13].map(|time| holder(&directory, A, time)), ["web", "web"]);
}

#[test]
fn setting_the_clock_back_neither_stalls_nor_confuses_answers() {
    let mut directory = Directory::new();
    list(&mut directory, 3600, &[&pod_at(A, "old", 3000)]);
    directory.tick(at(3601));
    directory.tick(at(0));
    assert_eq!([3600, 3601, 1].map(|time| holder(&directory, A, time)), ["old", "old?", "old?"]);
    list(&mut directory, 2, &[&pod_at(A, "new", 1)]);
    assert_eq!([3601, 2, 3].map(|time| holder(&directory, A, time)), ["old", "new", "new?"]);

    assert_eq!(owner(&directory, 7, 3601), "unknown?");
    directory.cgroups_scanned(at(2), []);
    assert_eq!([3601, 3].map(|time| owner(&directory, 7, time)), ["unknown", "unknown?"]);
}

#[test]
fn a_pod_stamped_in_the_future_holds_its_address_now() {
    let mut directory = Directory::new();
    list(&mut directory, 10, &[&pod_at(A, "web", 3600)]);
    assert_eq!(holder(&directory, A, 10), "web");
}

#[test]
fn a_gone_pod_is_remembered_for_ten_minutes() {
    let mut directory = Directory::new();
    directory.cgroup_created(1, &main_cgroup("web"), at(0));
    list(&mut directory, 10, &[&pod_at(A, "web", 0)]);
    list(&mut directory, 12, &[]);
    list(&mut directory, 600, &[]);
    assert_eq!([holder(&directory, A, 10), owner(&directory, 1, 10)], ["web", "web/main"]);
    list(&mut directory, 620, &[]);
    assert_eq!([holder(&directory, A, 10), owner(&directory, 1, 10)], ["none", "uid-web"]);
}

#[test]
fn a_flood_of_pods_pushes_out_the_longest_gone() {
    let mut directory = Directory::new();
    let ip = |number: u32| IpAddr::V4((0x0a00_0000 + number).into());
    let mut held = Vec::new();
    for round in 0..20 {
        let numbers = round * 1000..(round + 1) * 1000;
        let pods: Vec<_> = numbers.map(|number| pod_at(ip(number), &format!("p{number}"), 0)).collect();
        list(&mut directory, round.into(), &pods.iter().collect::<Vec<_>>());
        held.push(Arc::downgrade(&pods[0].identity));
    }
    assert_eq!([0, 10_000].map(|number| holder(&directory, ip(number), 0)), ["none", "p10000"]);
    assert_eq!([0, 10].map(|round| held[round].upgrade().is_some()), [false, true]);
}
