use podwire_lab::Lab;

#[test]
#[ignore = "`make test-source` installs the binary, and runs this"]
fn runs_outside_the_checkout() {
    let Some(lab) = Lab::start_with_containerd() else { return };
    let node = lab.node().with_containerd().start();
    let podwire = format!("{}/podwire", lab.files());
    std::fs::copy(std::env::var("PODWIRE_INSTALLED").unwrap(), &podwire).unwrap();
    node.run("mount", &["-t", "tmpfs", "hidden", crate::CHECKOUT]);
    let _agent = crate::names_connections(&lab, &node, &podwire, || node.spawn(&podwire, &["agent"]));
}
