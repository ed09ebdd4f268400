//! Agents' service-account tokens: reading one, and having one reviewed.

use std::net::IpAddr;
use std::path::Path;

use podwire_kube::{Api, Reviewer};

use super::reviews::{Rate, Turns, Verdict};

const MAX_TOKEN: u64 = 32 << 10;

/// Whose tokens a server accepts.
#[derive(Clone, Debug)]
pub struct Account {
    pub namespace: String,
    pub name: String,
    pub audience: String,
    pub rate: Option<Rate>,
}

pub(super) struct Tokens {
    account: Account,
    reviewer: Reviewer,
    pub(super) turns: Turns,
}

impl Tokens {
    pub(super) fn new(api: Api, account: Account) -> Self {
        Self { turns: Turns::new(account.rate), account, reviewer: Reviewer::new(api) }
    }

    /// Returns the node that the token is bound to, if any.
    pub(super) async fn review(&self, token: &str, from: Option<IpAddr>) -> Result<Option<String>, String> {
        let Account { namespace, name, audience, .. } = &self.account;
        let wanted = format!("system:serviceaccount:{namespace}:{name}");
        let review = async {
            match self.reviewer.authenticate_for(token, Some(audience)).await {
                Ok(Some(user)) if user.name == wanted => Verdict::Accepted(user.node().map(str::to_owned)),
                Ok(Some(user)) => {
                    Verdict::Rejected(format!("the token is that of {}, not of {wanted}", user.name))
                }
                Ok(None) => Verdict::Rejected(format!("the token is not valid for the audience {audience}")),
                Err(error) => Verdict::Unknown(error.to_string()),
            }
        };
        self.turns.take(token, from, review).await
    }
}

pub(super) fn read(path: &Path) -> Result<String, String> {
    let problem = |cause: &str| format!("cannot use the token {}: {cause}", path.display());
    let text = podwire_text::read(path, MAX_TOKEN).map_err(|error| problem(&error.to_string()))?;
    let token = text.trim();
    if token.is_empty() || !token.bytes().all(|it| it.is_ascii_graphic()) {
        return Err(problem("the file must hold one word of ASCII"));
    }
    Ok(token.to_owned())
}
