//! The web page, as one file in the binary, the answers that it asks for, and the server that shows it on loopback.
//! Its source is in `web`.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod answers;
mod loopback;

use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use http_body_util::Either;
use podwire_api::serving::{Refused, Response};

pub use crate::answers::Answers;
pub use crate::loopback::Loopback;

const HTML: &str = include_str!(concat!(env!("OUT_DIR"), "/page.html"));
/// Allows the page's own script and style, by their hashes, and nothing from elsewhere.
const POLICY: &str = include_str!(concat!(env!("OUT_DIR"), "/page.csp"));
const MISSING: &str = include_str!(concat!(env!("OUT_DIR"), "/missing"));

/// Why this binary has no page, and the cure.
pub fn missing() -> Option<String> {
    HTML.is_empty().then(|| {
        format!(
            "this podwire was built without its web page, since {MISSING}; install Node.js 18 or later with npm \
             and build it again, or use the .deb or the image"
        )
    })
}

pub fn page() -> Response {
    if let Some(reason) = missing() {
        return Refused::new(StatusCode::NOT_IMPLEMENTED, reason).into_response();
    }
    let mut response = Response::new(Either::Left(HTML.into()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    private(response)
}

/// Keeps a response out of caches, and its URL out of other sites' logs.
pub fn private(mut response: Response) -> Response {
    let headers =
        [(CACHE_CONTROL, "no-store"), (REFERRER_POLICY, "no-referrer"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
