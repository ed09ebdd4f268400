use super::*;

/// Thursday 8 January 2026, 13:00 in Berlin.
fn berlin() -> Clock {
    Clock {
        now: "2026-01-08T12:00:00Z".parse().unwrap(),
        zone: "Europe/Berlin".parse().unwrap(),
        date_order: None,
    }
}

#[track_caller]
fn utc(clock: &Clock, typed: &str) -> String {
    clock.read(typed).unwrap().at.to_string().replace(".000Z", "")
}

#[test]
fn times_with_a_zone_of_their_own_need_no_other() {
    for typed in [
        "2026-01-06T09:14:03Z",
        "2026-01-06t04:14:03-05:00",
        "2026-01-06 10:14:03+01",
        "2026-01-06 14:44:03 +0530",
        "2026-01-06 10:14:03,000 +0100",
        "2026-01-06 09:14:03 UTC",
        "2026-01-06 09:14:03 (UTC)",
        "2026-01-06 10:14:03 GMT+1",
        "2026-01-06 10:14:03 UTC +01:00",
        "2026-01-06 04:14:03 \u{2212}05:00",
        "2026-01-06 10:14:03 +0100 CET",
        "2026-01-06 04:14:03 America/New_York",
        "2026-01-06T18:14:03+09:00[Asia/Tokyo]",
        "2026-01-06T10:14:03 MEZ",
        "2026-01-06T05:14:03 America/La_Paz",
        "20260106T091403Z",
        "20260106T144403+0530",
        "20260106T091403 UTC",
        "Tue, 6 Jan 2026 10:14:03 +0100 (CET)",
        "Date: Tue, 06 Jan 2026 03:14:03 CST",
        "Tue, 06 Jan 26 04:14:03 EST",
        "Tue, 06 Jan 2026 10:14:03 CET",
        "6 Jan 2026 09:14:03 -0000",
        "Tue, 06 Jan 2026 09:14:03 GMT",
        "Tuesday, 06-Jan-26 09:14:03 GMT",
        "[06/Jan/2026:10:14:03 +0100]",
        "06/Jan/2026:01:14:03 -0800",
        "Tue Jan  6 10:14:03 CET 2026",
        "Tue Jan  6 06:14:03 -03 2026",
        "Tue 06 Jan 2026 01:14:03 AM PST",
        "Tue Jan 06 2026 10:14:03 GMT+0100 (Central European Standard Time)",
        "January 6th, 2026 at 6:14:03\u{202f}p.m. JST",
        "1767690843",
        "@1767690843",
        "1767690843000",
        "1767690843000000",
        "2 days 2h 45m 57s ago",
    ] {
        assert_eq!(utc(&berlin(), typed), "2026-01-06T09:14:03", "{typed}");
        assert_eq!(berlin().read(typed).unwrap().assumed_zone(), None, "{typed}");
    }
}

#[test]
fn times_without_a_zone_say_which_they_took() {
    for typed in [
        "2026-01-06 10:14:03",
        "2026-01-06T10:14:03",
        "20260106T101403",
        "2026/01/06 10:14:03",
        "[Tue Jan 06 10:14:03.000000 2026]",
        "Jan  6 10:14:03",
        "6 January 2026, 10:14:03",
        "Tue 06/01/2026 10:14:03",
        "last tuesday 10:14:03",
        "Tuesday at 10:14:03 am",
    ] {
        assert_eq!(utc(&berlin(), typed), "2026-01-06T09:14:03", "{typed}");
        assert_eq!(berlin().read(typed).unwrap().assumed_zone().unwrap(), "Europe/Berlin", "{typed}");
    }
}

#[test]
fn what_is_left_unsaid_is_the_latest_past() {
    for (typed, expected) in [
        (" Now ", "2026-01-08T12:00:00"),
        ("5m", "2026-01-08T11:55:00"),
        ("-1h30m", "2026-01-08T10:30:00"),
        ("an hour ago", "2026-01-08T11:00:00"),
        ("yesterday", "2026-01-06T23:00:00"),
        ("yesterday 14:00", "2026-01-07T13:00:00"),
        ("yesterday 2pm", "2026-01-07T13:00:00"),
        ("today 12:05 AM", "2026-01-07T23:05:00"),
        ("9:14", "2026-01-08T08:14:00"),
        ("13:01:00", "2026-01-07T12:01:00"),
        ("thursday 09:14", "2026-01-08T08:14:00"),
        ("last thursday 09:14", "2026-01-01T08:14:00"),
        ("Dec 31 23:59:60", "2025-12-31T22:59:59"),
        ("Jan 8 13:00:01", "2025-01-08T12:00:01"),
        ("Feb 29 08:00:00", "2024-02-29T07:00:00"),
        ("2025-07-01", "2025-06-30T22:00:00"),
        ("25/12/2025 10:00", "2025-12-25T09:00:00"),
        ("12/25/2025 10:00 PM", "2025-12-25T21:00:00"),
        ("01.01.2026 10:00", "2026-01-01T09:00:00"),
        ("1767690843.12", "2026-01-06T09:14:03.120Z"),
        ("2026-01-06 09:14:03,120Z", "2026-01-06T09:14:03.120Z"),
    ] {
        assert_eq!(utc(&berlin(), typed), expected, "{typed}");
    }
}

#[test]
fn nothing_is_guessed() {
    let malformed =
        ["", "5", "1230", "+5m", "25:00:00", "09:14-10:00", "1 month", "last 09:14", "13:00 pm", "é:é"];
    let named = [
        ("03/04/2026 10:00", "2026-04-03 (3 April) or 2026-03-04 (4 March)"),
        ("25/12/25 10:00", "write the year in full"),
        ("2026-02-30", "the calendar does not have"),
        ("Mon, 6 Jan 2026 10:14:03 +0100", "6 January 2026 is a Tuesday"),
        ("2026-01-06 09:14 CST", "China (+08:00)"),
        ("Tue, 6 Jan 2026 10:14:03 IST", "India (+05:30)"),
        ("Tue, 6 Jan 2026 10:14:03 XYZ", "is not a time such as"),
        ("2026-01-06 09:14 (their time)", "has no sure zone"),
        (
            "2025-10-26 02:30",
            "happened twice in Europe/Berlin, as the clocks changed: add an offset, +02 or +01",
        ),
        ("2025-03-30 02:30", "never happened"),
        ("2026-01-06 09:14-10:00", "09:14 at the offset -10:00, or the range from 09:14 to 10:00"),
        ("Jan 6 9:14\u{2013}10:00 CET", "or the range"),
        ("yesterday 09:14-10", "or the range"),
        ("0026-01-06 09:14", "out of range"),
        ("1.76769E+12", "a spreadsheet's number"),
    ];
    for (typed, words) in malformed.map(|typed| (typed, "is not a time such as")).into_iter().chain(named) {
        let message = berlin().read(typed).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn an_offset_is_no_range_after_seconds_or_a_t() {
    for typed in ["2026-01-06 09:14:00-10:00", "2026-01-06T09:14-10:00", "2026-01-06 09:14 -1000"] {
        assert_eq!(utc(&berlin(), typed), "2026-01-06T19:14:00", "{typed}");
    }
}

#[test]
fn a_time_means_all_of_its_last_unit_in_every_form() {
    let (second, minute, hour) = (1000, 60_000, 3_600_000);
    for (typed, since, millis) in [
        ("2026-01-06", "2026-01-05T23:00:00Z", 24 * hour),
        ("2026-01-06[Asia/Tokyo]", "2026-01-05T15:00:00Z", 24 * hour),
        ("2025-03-30", "2025-03-29T23:00:00Z", 23 * hour),
        ("2025-10-26", "2025-10-25T22:00:00Z", 25 * hour),
        ("yesterday", "2026-01-06T23:00:00Z", 24 * hour),
        ("yesterday 2pm", "2026-01-07T13:00:00Z", hour),
        ("2026-01-06T09", "2026-01-06T08:00:00Z", hour),
        ("2026-01-06T09Z", "2026-01-06T09:00:00Z", hour),
        ("9:14", "2026-01-08T08:14:00Z", minute),
        ("yesterday noon", "2026-01-07T11:00:00Z", minute),
        ("20260106T0914+0100", "2026-01-06T08:14:00Z", minute),
        ("20260106T0914+0100[Europe/Berlin]", "2026-01-06T08:14:00Z", minute),
        ("Tue, 6 Jan 2026 10:14 +0100", "2026-01-06T09:14:00Z", minute),
        ("Tue, 6 Jan 2026 10:14:00 +0100", "2026-01-06T09:14:00Z", second),
        ("20260106T091400Z", "2026-01-06T09:14:00Z", second),
        ("2026-01-06 9:14:03 am UTC", "2026-01-06T09:14:03Z", second),
        ("2026-01-06 09:14:03.1Z", "2026-01-06T09:14:03.1Z", 100),
        ("2026-01-06 09:14:03,12Z", "2026-01-06T09:14:03.12Z", 10),
        ("2026-01-06T09:14:03.120456Z", "2026-01-06T09:14:03.12Z", 1),
        ("1767690843", "2026-01-06T09:14:03Z", second),
        ("@1767690843.1", "2026-01-06T09:14:03.1Z", 100),
        ("1767690843120", "2026-01-06T09:14:03.12Z", 1),
        ("1767690843120456", "2026-01-06T09:14:03.12Z", 1),
        ("now", "2026-01-08T12:00:00Z", 1),
        ("5m", "2026-01-08T11:54:00.001Z", minute),
        ("1h0m", "2026-01-08T10:59:00.001Z", minute),
        ("2 hours ago", "2026-01-08T09:00:00.001Z", hour),
        ("1.5h", "2026-01-08T10:24:00.001Z", 6 * minute),
    ] {
        let when = berlin().read(typed).unwrap().when(std::time::Duration::ZERO);
        assert_eq!((when.at, when.length.as_millis()), (since.parse().unwrap(), millis), "{typed}");
    }
}

#[test]
fn a_time_that_a_wrong_zone_may_have_sent_back_is_warned_of() {
    let warns = |clock: &Clock, typed| clock.read(typed).unwrap().recurrence_warning().is_some();
    for typed in ["Jan 8 21:00:00", "Jan 9 02:59:00", "13:01", "02:00", "thursday 14:00"] {
        assert!(warns(&berlin(), typed), "{typed}");
    }
    for typed in ["Jan 9 03:01:00", "Jan 8 12:00:00", "09:14", "yesterday 14:00", "2025-01-08 21:00", "5m"] {
        assert!(!warns(&berlin(), typed), "{typed}");
    }
    assert!(warns(&Clock { now: "2025-12-31T20:00:00Z".parse().unwrap(), ..berlin() }, "Jan 1 03:00:00"));
}

#[test]
fn flags_settle_what_is_ambiguous() {
    let india = Clock { zone: "asia/kolkata".parse().unwrap(), date_order: Some(DateOrder::Mdy), ..berlin() };
    assert_eq!(utc(&india, "1/6/26 14:44:03 IST"), "2026-01-06T09:14:03");
    assert_eq!(utc(&berlin(), "2025-10-26 02:30 CEST"), "2025-10-26T00:30:00");
    let local = Clock { zone: Zone { is_local: true, ..india.zone.clone() }, ..india };
    assert!(local.read("2026-01-06 14:44:03 IST").is_err());
}
