//! The requests of libpmix's that wait for the hub. This does no I/O, and is told the time.

use super::ffi::{
    SUCCESS, Status,
    bindings::{PMIX_ERR_DUPLICATE_KEY, PMIX_ERR_NOT_FOUND, PMIX_ERR_TIMEOUT, PMIX_RANK_WILDCARD},
    upcalls::Request,
};
use ckpt_abi::message::{HubRequest, Rank, Ticket};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// Tickets below this are ranks, and belong to the PMI server.
const FIRST_TICKET: Ticket = 1 << 32;
/// How often the hub is asked again for a name that a rank waits for.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(50);

/// The unanswered requests, by ticket. `C` is the means to complete one.
pub struct PendingRequests<C> {
    world_size: u32,
    next_ticket: Ticket,
    requests: BTreeMap<Ticket, Pending<C>>,
}

struct Pending<C> {
    completion: C,
    /// The status that libpmix is given if the hub refuses the request.
    refusal: Status,
    lookup: Option<LookupRetry>,
}

/// The state of a lookup that is repeated until its name has been published.
struct LookupRetry {
    name: Vec<u8>,
    /// The timeout is counted in tries and not in time, because the clock runs on during a checkpoint.
    tries_left: u128,
    /// When to ask again. This is `None` while the hub has yet to answer.
    next_try: Option<Instant>,
}

/// A request that is over, and what libpmix is to be told.
#[derive(Debug, PartialEq)]
pub struct Finished<C> {
    pub completion: C,
    pub status: Status,
    pub data: Vec<u8>,
}

impl<C> PendingRequests<C> {
    pub fn new(world_size: u32) -> Self {
        Self { world_size, next_ticket: FIRST_TICKET, requests: BTreeMap::new() }
    }

    /// Keeps `completion` under a new ticket, and returns what to ask the hub.
    pub fn add(&mut self, request: Request, completion: C) -> HubRequest {
        let ticket = self.new_ticket();
        let mut pending = Pending { completion, refusal: PMIX_ERR_NOT_FOUND, lookup: None };
        let hub_request = match request {
            Request::Collective { label, members, data } => {
                HubRequest::Fence { ticket, label: label.into(), ranks: self.fence_ranks(members), data: data.into() }
            }
            Request::DirectModex(rank) => HubRequest::Fetch { ticket, rank },
            Request::Publish { name, value, once } => {
                pending.refusal = PMIX_ERR_DUPLICATE_KEY;
                HubRequest::Publish { ticket, name: name.into(), value: value.into(), once }
            }
            Request::Unpublish { name } => HubRequest::Unpublish { ticket, name: name.into() },
            Request::Lookup { name, timeout } => {
                let tries_left = timeout.as_millis() / LOOKUP_INTERVAL.as_millis();
                if tries_left > 0 {
                    pending.refusal = PMIX_ERR_TIMEOUT;
                }
                pending.lookup = Some(LookupRetry { name: name.clone(), tries_left, next_try: None });
                HubRequest::Lookup { ticket, name: name.into() }
            }
        };
        self.requests.insert(ticket, pending);
        hub_request
    }

    pub fn new_ticket(&mut self) -> Ticket {
        self.next_ticket += 1;
        self.next_ticket - 1
    }

    /// Lists a collective's members as the hub wants them: in ascending order, or none to mean all.
    fn fence_ranks(&self, mut ranks: Vec<Rank>) -> Vec<Rank> {
        ranks.sort_unstable();
        ranks.dedup();
        let is_everyone = ranks.contains(&PMIX_RANK_WILDCARD) || ranks.len() == self.world_size as usize;
        if is_everyone { Vec::new() } else { ranks }
    }

    /// Takes the hub's answer, where `None` is a refusal.
    ///
    /// It returns `None` if the ticket is not one of these, or if the request is a lookup that will be tried again.
    pub fn answer(&mut self, ticket: Ticket, value: Option<Vec<u8>>, now: Instant) -> Option<Finished<C>> {
        if value.is_none()
            && let Some(lookup) = &mut self.requests.get_mut(&ticket)?.lookup
            && lookup.tries_left > 0
        {
            lookup.tries_left -= 1;
            lookup.next_try = Some(now + LOOKUP_INTERVAL);
            return None;
        }
        let Pending { completion, refusal, .. } = self.requests.remove(&ticket)?;
        let status = if value.is_some() { SUCCESS } else { refusal };
        Some(Finished { completion, status, data: value.unwrap_or_default() })
    }

    pub fn has_lookups(&self) -> bool {
        self.requests.values().any(|pending| pending.lookup.is_some())
    }

    /// Returns the lookups that are to be sent to the hub again now.
    pub fn due_lookups(&mut self, now: Instant) -> Vec<HubRequest> {
        let mut due = Vec::new();
        for (&ticket, pending) in &mut self.requests {
            let Some(lookup) = &mut pending.lookup else { continue };
            if lookup.next_try.is_some_and(|when| when <= now) {
                lookup.next_try = None;
                due.push(HubRequest::Lookup { ticket, name: lookup.name.clone().into() });
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(timeout: Duration) -> Request {
        Request::Lookup { name: b"service".to_vec(), timeout }
    }

    #[test]
    fn a_collective_has_the_same_ranks_however_its_members_are_listed() {
        for (members, expected) in
            [(vec![2, 0, 2], vec![0, 2]), (vec![2, 1, 0], vec![]), (vec![PMIX_RANK_WILDCARD], vec![])]
        {
            let request = PendingRequests::new(3).add(Request::Collective { label: vec![], members, data: vec![] }, ());
            assert!(matches!(&request, HubRequest::Fence { ranks, .. } if *ranks == expected), "{request:?}");
        }
    }

    #[test]
    fn each_answer_completes_its_own_request_once() {
        let now = Instant::now();
        let mut pending = PendingRequests::new(2);
        pending.add(Request::DirectModex(1), "modex");
        pending.add(Request::Publish { name: vec![1], value: vec![2], once: false }, "publish");
        pending.add(lookup(Duration::ZERO), "lookup");
        let finished = |completion, status, data| Some(Finished { completion, status, data });

        assert_eq!(pending.answer(1, Some(vec![7]), now), None, "a ticket of the PMI server's");
        assert_eq!(pending.answer(FIRST_TICKET + 2, None, now), finished("lookup", PMIX_ERR_NOT_FOUND, vec![]));
        assert_eq!(pending.answer(FIRST_TICKET + 1, None, now), finished("publish", PMIX_ERR_DUPLICATE_KEY, vec![]));
        assert_eq!(pending.answer(FIRST_TICKET, Some(vec![7]), now), finished("modex", SUCCESS, vec![7]));
        assert_eq!(pending.answer(FIRST_TICKET, Some(vec![7]), now), None);
    }

    #[test]
    fn a_waiting_lookup_gets_all_its_tries_however_long_a_checkpoint_takes() {
        let mut now = Instant::now();
        let mut pending = PendingRequests::new(2);
        let request = pending.add(lookup(2 * LOOKUP_INTERVAL), ());
        for _ in 0..2 {
            assert_eq!(pending.answer(FIRST_TICKET, None, now), None);
            assert_eq!(pending.due_lookups(now), []);
            now += Duration::from_secs(3600);
            assert_eq!(pending.due_lookups(now), std::slice::from_ref(&request));
            assert_eq!(pending.due_lookups(now), []);
        }
        assert_eq!(pending.answer(FIRST_TICKET, None, now).unwrap().status, PMIX_ERR_TIMEOUT);
        assert!(!pending.has_lookups());
    }
}
