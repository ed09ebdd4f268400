//! Questions about the past.

use std::ops::ControlFlow;
use std::path::Path;

use podwire_api::Failure;
use podwire_kernel::Clock;
use podwire_model::{Answer, Gap, PublicAddress, Question, Record, Window};
use podwire_store::{Reader, Summary};

pub(crate) struct History {
    reader: Reader,
    public: Vec<PublicAddress>,
}

impl History {
    pub(crate) fn new(dir: &Path, public: Vec<PublicAddress>) -> Self {
        Self { reader: Reader::new(dir), public }
    }

    pub(crate) fn public_addresses(&self) -> &[PublicAddress] {
        &self.public
    }

    pub(crate) fn summary(&self) -> Result<Summary, podwire_store::Error> {
        self.reader.summary()
    }

    pub(crate) async fn whois(&self, _question: Question) -> Result<Answer, Failure> {
        Err(Failure::new("this history cannot be searched by time"))
    }

    pub(crate) async fn token(&self, _token: &str) -> Result<Answer, Failure> {
        Err(Failure::new("this history cannot be searched by token"))
    }

    pub(crate) fn coverage(&self, window: Window) -> Result<(Window, Vec<Gap>), Failure> {
        let used = Reader::align(window);
        // The part of a bucket that lies in the future is no gap.
        let so_far = Window { until: used.until.min(Clock::now().timestamp()), ..used };
        Ok((used, self.reader.gaps(so_far).map_err(Failure::new)?))
    }

    pub(crate) fn flows(
        &self,
        window: Window,
        each: &mut dyn FnMut(Record) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.reader.flows(window, each).map_err(Failure::new)
    }
}
