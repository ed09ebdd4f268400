//! How often the API server is asked to review a token. Anyone who reaches the agents' port can cause a review.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

/// Reviews that wait or run. An agent beyond these tries again.
const MAX_REVIEWS: usize = 4096;
const MAX_WAIT: Duration = Duration::from_secs(8);
/// A token that was rejected gets only turns that are to spare, for so long or until it is accepted.
const TOKEN_MEMORY: Duration = Duration::from_secs(3600);
/// An address that shows so many new bad tokens within its memory gets only turns that nobody is waiting for.
/// Fewer prove nothing, since a whole fleet may be behind one address.
const MAX_BAD_TOKENS: u32 = 10;
const ADDRESS_MEMORY: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 8192;
const BUSY: &str = "too many tokens await review; try again";
/// Those of Kubernetes' own client.
const DEFAULT_QPS: f64 = 5.0;
const DEFAULT_BURST: u32 = 10;
const MAX_INTERVAL: Duration = Duration::from_secs(3600);

/// A limit on reviews.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    interval: Duration,
    burst: usize,
    counts_good_tokens: bool,
}

impl Rate {
    /// As in Kubernetes' client, 0 means the default, and a negative rate no limit. But the default rate is only for
    /// reviews that fail, since at five a second 5,000 agents would take 17 minutes to link.
    pub fn new(qps: f64, burst: u32) -> Option<Self> {
        let is_default = qps == 0.0;
        let interval =
            Duration::try_from_secs_f64(if is_default { DEFAULT_QPS } else { qps }.recip()).ok()?;
        let burst = if burst == 0 { DEFAULT_BURST } else { burst } as usize;
        Some(Self {
            interval: interval.min(MAX_INTERVAL),
            burst: burst.min(MAX_REVIEWS),
            counts_good_tokens: !is_default,
        })
    }
}

pub(super) enum Verdict<T> {
    Accepted(T),
    Rejected(String),
    /// The API server gave no answer, which says nothing of the token.
    Unknown(String),
}

pub(super) struct Turns {
    rate: Option<Rate>,
    places: Semaphore,
    /// A review that counts gives its turn back only when the rate allows.
    turns: Arc<Semaphore>,
    /// When the reviews so far would have ended, had they kept to the rate.
    booked_until: Mutex<Instant>,
    /// By their hashes, so that no token stays in memory.
    bad_tokens: ExpiringCounts<u64>,
    hasher: RandomState,
    bad_addresses: ExpiringCounts<Option<IpAddr>>,
}

impl Turns {
    pub(super) fn new(rate: Option<Rate>) -> Self {
        Self {
            rate,
            places: Semaphore::new(MAX_REVIEWS),
            turns: Semaphore::new(rate.map_or(0, |rate| rate.burst)).into(),
            booked_until: Mutex::new(Instant::now()),
            bad_tokens: ExpiringCounts::new(TOKEN_MEMORY),
            hasher: RandomState::new(),
            bad_addresses: ExpiringCounts::new(ADDRESS_MEMORY),
        }
    }

    /// Runs `review` in its turn, or else refuses.
    pub(super) async fn take<T>(
        &self,
        token: &str,
        from: Option<IpAddr>,
        review: impl Future<Output = Verdict<T>>,
    ) -> Result<T, String> {
        let _place = self.places.try_acquire().map_err(|_| BUSY)?;
        let Some(rate) = self.rate else { return review.await.into_result() };
        let (turns, hash) = (self.turns.clone(), self.hasher.hash_one(token));
        let was_rejected = self.bad_tokens.count(&hash) > 0;
        let turn = if was_rejected && turns.available_permits() <= rate.burst / 2 {
            None
        } else if was_rejected || self.bad_addresses.count(&from) >= MAX_BAD_TOKENS {
            turns.try_acquire_owned().ok()
        } else {
            timeout(MAX_WAIT, turns.acquire_owned()).await.ok().and_then(Result::ok)
        };
        let turn = turn.ok_or(BUSY)?;
        let began = Instant::now();
        let verdict = review.await;
        match verdict {
            Verdict::Accepted(_) => self.bad_tokens.forget(&hash),
            Verdict::Rejected(_) if !was_rejected => {
                self.bad_tokens.add(hash);
                self.bad_addresses.add(from);
            }
            _ => {}
        }
        let result = verdict.into_result();
        if result.is_err() || was_rejected || rate.counts_good_tokens {
            let mut booked_until = self.booked_until.lock();
            *booked_until = began.max(*booked_until) + rate.interval;
            let pause = sleep_until(*booked_until);
            tokio::spawn(async move {
                pause.await;
                drop(turn);
            });
        }
        result
    }

    /// For a good token that got its agent no link, and so will be back.
    pub(super) fn disfavour(&self, token: &str) {
        self.bad_tokens.add(self.hasher.hash_one(token));
    }
}

impl<T> Verdict<T> {
    fn into_result(self) -> Result<T, String> {
        match self {
            Self::Accepted(value) => Ok(value),
            Self::Rejected(reason) | Self::Unknown(reason) => Err(reason),
        }
    }
}

/// Counts, each of which is forgotten some time after it began.
struct ExpiringCounts<K> {
    memory: Duration,
    counts: Mutex<HashMap<K, (u32, Instant)>>,
}

impl<K: Eq + Hash> ExpiringCounts<K> {
    fn new(memory: Duration) -> Self {
        Self { memory, counts: Mutex::default() }
    }

    fn count(&self, key: &K) -> u32 {
        self.counts
            .lock()
            .get(key)
            .filter(|(_, until)| Instant::now() < *until)
            .map_or(0, |(count, _)| *count)
    }

    fn forget(&self, key: &K) {
        self.counts.lock().remove(key);
    }

    fn add(&self, key: K) {
        let now = Instant::now();
        let mut counts = self.counts.lock();
        if counts.len() >= MAX_REMEMBERED {
            counts.retain(|_, (_, until)| now < *until);
        }
        if let Some((count, _)) = counts.get_mut(&key).filter(|(_, until)| now < *until) {
            *count = count.saturating_add(1);
        } else if counts.len() < MAX_REMEMBERED {
            counts.insert(key, (1, now + self.memory));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;
    use tokio::time::sleep;

    use super::*;

    type Answer = fn() -> Verdict<()>;

    const GOOD: Answer = || Verdict::Accepted(());
    const BAD: Answer = || Verdict::Rejected("bad".into());
    const OUTAGE: Answer = || Verdict::Unknown("down".into());
    const FLEET: [u8; 4] = [192, 0, 2, 1];

    fn turns(qps: f64) -> Arc<Turns> {
        Arc::new(Turns::new(Rate::new(qps, 0)))
    }

    /// Whether the API server, which takes 10 ms, was asked.
    async fn is_reviewed(turns: Arc<Turns>, token: String, from: [u8; 4], answer: Answer) -> bool {
        let review = async {
            sleep(Duration::from_millis(10)).await;
            answer()
        };
        turns.take(&token, Some(from.into()), review).await != Err(BUSY.to_owned())
    }

    /// How many of 5,000 agents behind one address get a review.
    async fn reviews_of_a_fleet(turns: &Arc<Turns>, answer: Answer) -> usize {
        let fleet: JoinSet<_> =
            (0..5000).map(|agent| is_reviewed(turns.clone(), agent.to_string(), FLEET, answer)).collect();
        fleet.join_all().await.into_iter().filter(|was| *was).count()
    }

    #[tokio::test(start_paused = true)]
    async fn the_default_rate_is_for_bad_tokens_and_a_given_one_for_all() {
        // The burst, and 8 s of the rate.
        assert!((49..=50).contains(&reviews_of_a_fleet(&turns(0.0), BAD).await));
        assert!((169..=170).contains(&reviews_of_a_fleet(&turns(20.0), GOOD).await));
        assert_eq!(reviews_of_a_fleet(&turns(0.0), GOOD).await, MAX_REVIEWS);
        assert_eq!(reviews_of_a_fleet(&turns(-1.0), BAD).await, MAX_REVIEWS);
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_keeps_failing_holds_up_no_other() {
        let turns = turns(0.0);
        for token in 0..1000 {
            tokio::spawn(is_reviewed(turns.clone(), token.to_string(), [192, 0, 2, 2], BAD));
            sleep(Duration::from_millis(5)).await;
        }
        let began = Instant::now();
        assert!(is_reviewed(turns, "good".into(), FLEET, GOOD).await);
        assert!(began.elapsed() < Duration::from_millis(250));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_held_against_nobody() {
        let turns = turns(0.0);
        assert!((49..=50).contains(&reviews_of_a_fleet(&turns, OUTAGE).await));
        sleep(Duration::from_secs(2)).await;
        assert_eq!(reviews_of_a_fleet(&turns, GOOD).await, MAX_REVIEWS);
    }

    #[tokio::test(start_paused = true)]
    async fn stale_agents_do_not_starve_those_behind_the_same_address() {
        let turns = turns(0.0);
        for attempt in 0..1000 {
            is_reviewed(turns.clone(), format!("stale {}", attempt % 5), FLEET, BAD).await;
            sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(reviews_of_a_fleet(&turns, GOOD).await, MAX_REVIEWS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_good_token_whose_claims_were_refused_keeps_to_the_rate() {
        let turns = turns(0.0);
        let (began, mut reviews) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_secs(10) {
            reviews += usize::from(is_reviewed(turns.clone(), "good".into(), FLEET, GOOD).await);
            turns.disfavour("good");
            sleep(Duration::from_millis(10)).await;
        }
        assert!((50..=57).contains(&reviews), "{reviews}");
    }
}
