//! The way to a bucket, and what its listings say.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use podwire_export::{BucketUrl, Failure, now};
use podwire_model::Window;

use crate::blocks::Blocks;
use crate::layout::{self, FORMAT, FORMAT_KEY, Listed};

/// Whoever calls tries again later, or has a gap to show.
const RETRIES: usize = 2;
const RETRY_TIME: Duration = Duration::from_secs(3);
/// Of one listing. Several years of a cluster that replaces a hundred nodes a day.
const MAX_LISTED: usize = 200_000;
/// A silent connection is noted for a new day only once its agent begins a slice.
const INDEX_LAG: Duration = Duration::from_secs(3600);

/// A prefix in a bucket.
pub struct Bucket {
    pub(crate) store: PrefixStore<AmazonS3>,
    pub(crate) blocks: Blocks,
    url: BucketUrl,
}

impl std::fmt::Debug for Bucket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.url.fmt(f)
    }
}

impl Bucket {
    /// Takes the server and the credentials from the `AWS_*` variables, or from the machine's role. Sends nothing yet.
    pub fn open(url: &BucketUrl) -> Result<Self, Failure> {
        Self::with(url, AmazonS3Builder::from_env())
    }

    /// The same with `settings` in the place of the variables, such as `aws_endpoint_url`.
    pub fn with_settings(url: &BucketUrl, settings: &[(&str, &str)]) -> Result<Self, Failure> {
        let set = |builder: AmazonS3Builder, (key, value): &(&str, &str)| {
            key.to_lowercase().parse().map(|key| builder.with_config(key, *value))
        };
        Self::with(
            url,
            settings.iter().try_fold(AmazonS3Builder::new(), set).map_err(|error| unusable(url, &error))?,
        )
    }

    fn with(url: &BucketUrl, builder: AmazonS3Builder) -> Result<Self, Failure> {
        let retry = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_TIME, ..RetryConfig::default() };
        // It applies only where the user's own endpoint begins with `http:`.
        let builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), "true");
        let store = builder
            .with_bucket_name(&url.bucket)
            .with_retry(retry)
            .build()
            .map_err(|error| unusable(url, &error))?;
        Ok(Self {
            store: PrefixStore::new(store, url.prefix.as_str()),
            blocks: Blocks::default(),
            url: url.clone(),
        })
    }

    pub fn url(&self) -> &BucketUrl {
        &self.url
    }

    /// Fails unless an agent has written here, in a format that this release reads.
    pub async fn check(&self) -> Result<(), Failure> {
        let key = Path::from(FORMAT_KEY);
        let Some(text) = self.get(&key).await? else {
            return Err(Failure::new(
                format!("{} holds no podwire history", self.url),
                "give the URL that the agents have in --export",
            ));
        };
        match String::from_utf8_lossy(&text).trim().parse::<u32>() {
            Ok(found) if found > FORMAT => Err(Failure::new(
                format!("{} has format {found}, and this podwire reads {FORMAT}", self.url),
                "upgrade podwire",
            )),
            _ => Ok(()),
        }
    }

    /// Those of one node or of all, by node and then by time.
    pub async fn histories(&self, node: Option<&str>) -> Result<Vec<Listed>, Failure> {
        let mut all = Listed::all(&self.list(&layout::manifests(node)).await?);
        all.retain(|history| !history.has_expired(now()));
        Ok(all)
    }

    /// The nodes that may have had `address` in `window`. It takes two requests for each day.
    pub async fn holders(&self, address: IpAddr, window: Window) -> Result<BTreeSet<String>, Failure> {
        let days = layout::days(Window { since: window.since - INDEX_LAG, ..window });
        let folders =
            Vec::from_iter(days.flat_map(|day| [Some(address), None].map(|it| layout::holders(day, it))));
        let marks = try_join_all(folders.iter().map(|folder| self.list(folder))).await?;
        Ok(marks.iter().flatten().filter_map(|mark| mark.location.filename().map(layout::decoded)).collect())
    }

    pub(crate) async fn list(&self, folder: &Path) -> Result<Vec<ObjectMeta>, Failure> {
        let listed: Vec<_> = self
            .store
            .list(Some(folder))
            .take(MAX_LISTED + 1)
            .try_collect()
            .await
            .map_err(|error| self.failure("list", folder, &error))?;
        if listed.len() > MAX_LISTED {
            return Err(Failure::new(
                format!("{} has over {MAX_LISTED} objects", self.name_of(folder)),
                "give each cluster a prefix of its own",
            ));
        }
        Ok(listed)
    }

    /// `None` if there is no such object.
    pub(crate) async fn get(&self, key: &Path) -> Result<Option<Bytes>, Failure> {
        match async { self.store.get(key).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            got => got.map(Some).map_err(|error| self.failure("read", key, &error)),
        }
    }

    /// Returns the object's ETag.
    pub(crate) async fn put(&self, key: &Path, bytes: Bytes) -> Result<Option<String>, Failure> {
        self.store
            .put(key, bytes.into())
            .await
            .map(|put| put.e_tag)
            .map_err(|error| self.failure("write", key, &error))
    }

    pub(crate) async fn delete(&self, keys: Vec<Path>) -> Result<(), Failure> {
        let mut results = self.store.delete_stream(stream::iter(keys).map(Ok).boxed());
        while let Some(result) = results.next().await {
            match result {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failure("delete in", &Path::default(), &error)),
            }
        }
        Ok(())
    }

    pub(crate) fn name_of(&self, key: &Path) -> String {
        format!("{}/{key}", self.url)
    }

    pub(crate) fn failure(&self, action: &str, key: &Path, error: &object_store::Error) -> Failure {
        let cause = brief(error);
        let problem = format!("cannot {action} {}: {cause}", self.name_of(key));
        let has = |words: &[&str]| words.iter().any(|word| cause.contains(word));
        match () {
            () if has(&["NoSuchBucket"]) => Failure::new(problem, "make the bucket, or check its name"),
            () if has(&["Redirect", "redirect", "AuthorizationHeaderMalformed"]) => {
                Failure::new(problem, "set AWS_REGION to the bucket's")
            }
            () if has(&[
                "AccessDenied",
                "InvalidAccessKeyId",
                "SignatureDoesNotMatch",
                "ExpiredToken",
                "403 Forbidden",
            ]) =>
            {
                Failure::new(problem, "check the credentials, and the bucket's policy")
            }
            () => {
                Failure::new(problem, "check AWS_ENDPOINT_URL and the credentials, and that the server is up")
                    .unanswered()
            }
        }
    }
}

/// The innermost cause, or the server's own words. The rest repeats the URL and the retries.
fn brief(error: &object_store::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let between = |tag: &str| Some(text.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0);
    match between("Code").zip(between("Message")) {
        Some((code, message)) => format!("{code}: {message}"),
        None => text.replace('\n', " "),
    }
}

fn unusable(url: &BucketUrl, error: &object_store::Error) -> Failure {
    Failure::new(format!("cannot use {url}: {}", brief(error)), "check the AWS_* variables")
}
