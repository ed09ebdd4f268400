//! The lab's control plane. The tests of podwire in a cluster show that the whole of Kubernetes works.

use podwire_lab::{Authority, Bound, Lab};

#[test]
fn the_api_server_knows_each_credential_and_survives_a_restart() {
    let Some(lab) = Lab::start_with_control_plane() else { return };
    let plane = lab.control_plane().start();
    let who = |kubeconfig: String| plane.try_kubectl(&["auth", "whoami", "--kubeconfig", &kubeconfig]).stdout;
    let holder = |certificate| who(plane.kubeconfig_with_certificate(&certificate));

    let ada = holder(plane.authority().client("ada", &["red", "blue/green"]));
    assert!(["ada", "red", "blue/green"].iter().all(|word| ada.contains(word)), "{ada}");
    assert_eq!(holder(plane.authority().expired_client("ada", &[])), "");
    assert_eq!(holder(Authority::new(&lab).client("ada", &[])), "");

    plane.apply(
        "apiVersion: v1\nkind: ServiceAccount\nmetadata: {name: robot}\n---\n\
         apiVersion: v1\nkind: Node\nmetadata: {name: n7}",
    );
    let token = plane.token("default", "robot", Bound::Node("n7"));
    plane.freeze_api_server();
    assert!(!plane.try_kubectl(&["get", "--raw", "/readyz", "--request-timeout=200ms"]).status.success());
    plane.thaw_api_server();
    plane.restart_api_server();
    let robot = who(plane.kubeconfig_with_token(&token));
    assert!(robot.contains("system:serviceaccount:default:robot") && robot.contains("n7"), "{robot}");
}
