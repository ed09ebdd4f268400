use podwire_cni::{Config, Error, Port, Request, Runtime};

fn main() -> Result<(), Error> {
    let runtime = Runtime::new(Config::default()).on_warning(|warning| eprintln!("{warning}"));

    let mut request = Request::new("web", "apps");
    request.ports = Port::parse("8080:80/tcp")?;
    for attachment in runtime.attach(&request)? {
        println!("{} has {:?}", attachment.interface, attachment.addresses);
    }
    runtime.detach("web")
}
