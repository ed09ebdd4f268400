//! `cost` and `policy generate`, from their questions to their output.

use std::hint::black_box;
use std::time::{Duration, Instant};

use podwire_insight::cost::{Bill, Prices};
use podwire_insight::policy::Edges;
use podwire_model::Query;
use podwire_store::Reader;

use crate::{ALL_TIME, Result, go_on, report};

pub(crate) fn measure(reader: &Reader, scan: Duration) -> Result<()> {
    let thrice = |what: String, work: &dyn Fn() -> Result<usize>| -> Result<()> {
        let timed = |_| Ok(Instant::now()).and_then(|began| work().map(black_box).map(|_| began.elapsed()));
        report(&what, (0..3).map(timed).collect::<Result<_>>()?, scan);
        Ok(())
    };
    for by in ["namespace", "label:app.kubernetes.io/name", "dns"] {
        thrice(format!("cost by {by}"), &|| {
            let (mut bill, by) = Bill::new(&by.parse()?, Prices::default())?;
            reader
                .totals(&Query { group_by: Some(by), ..Query::new(ALL_TIME) }, &mut go_on)?
                .finish()
                .for_each(|total| bill.add(total));
            Ok(bill.finish().len())
        })?;
    }
    // The busiest namespace, a middling one, and the quietest.
    for namespace in ["team-0", "team-5", "team-11"] {
        thrice(format!("policy generate -n {namespace}"), &|| {
            let mut edges = Edges::new(namespace, false, false)?;
            while let Some(question) = edges.next_question() {
                edges.take_answer(reader.totals(&question, &mut go_on)?.finish().collect());
            }
            Ok(edges.into_policies(false).ok_or("no traffic")?.yaml.len())
        })?;
    }
    Ok(())
}
