//! Servers for the parameter server and BytePS strategies.

use std::ptr;

use crate::boundary::{c_name, index, text};
use crate::error::check;
use crate::library::check_version;
use crate::{Buckets, Result, sys};

/// What a server has done so far, with the fields of `ddp_server_load`.
pub type ServerLoad = sys::ddp_server_load;

/// Listens, and serves on a thread of its own until it is dropped.
///
/// ```
/// use libddp::{Server, Strategy};
/// # let world = libddp::Communicator::new()?;
/// let server = Server::new("127.0.0.1:0")?;
/// let buckets = world.buckets().strategy(Strategy::BytePs).servers(&server.address()).commit()?;
/// assert_eq!(server.load()?.open_sets, 1);
/// # drop(buckets);
/// # Ok::<(), libddp::Error>(())
/// ```
#[derive(Debug)]
pub struct Server(*mut sys::ddp_server);

// SAFETY: any thread may use a server at any time.
unsafe impl Send for Server {}
// SAFETY: likewise.
unsafe impl Sync for Server {}

impl Server {
    /// `address` is "host:port", where port 0 takes a free one, or "@name" for this host's jobs.
    pub fn new(address: &str) -> Result<Self> {
        Self::with_token(address, "")
    }

    /// With the jobs' secret, in place of `LIBDDP_TOKEN`.
    pub fn with_token(address: &str, token: &str) -> Result<Self> {
        check_version()?;
        let (address, token) = (c_name(address, "The address")?, c_name(token, "The token")?);
        let options = sys::ddp_server_options {
            address: address.as_ptr(),
            token: token.as_ptr(),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the struct has its size, and its strings outlive the call.
        check(unsafe { sys::ddp_server_create(&options, &mut raw) })?;
        Ok(Self(raw))
    }

    /// For the workers' [`servers`](crate::BucketsBuilder::servers).
    pub fn address(&self) -> String {
        // SAFETY: the handle is alive, and the string lives as long.
        unsafe { text(sys::ddp_server_address(self.0)) }
    }

    /// Its sets, traffic and memory.
    pub fn load(&self) -> Result<ServerLoad> {
        let mut load = ServerLoad::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_server_get_load(self.0, &mut load) })?;
        Ok(load)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and is not used again.
        unsafe { sys::ddp_server_destroy(self.0) };
    }
}

/// For a parameter server with a staleness other than 0. Otherwise these do and find nothing.
impl Buckets {
    /// Waits until all living workers have called it, and gives them the same parameters.
    pub fn settle(&mut self) -> Result<()> {
        // SAFETY: the handle is alive, and no parameter is borrowed.
        check(unsafe { sys::ddp_buckets_settle(self.raw) })
    }

    /// The ranks that have died or failed while the others trained on.
    pub fn lost_workers(&self) -> Result<Vec<usize>> {
        let mut ranks = Vec::new();
        loop {
            let (room, mut count) = (ranks.len(), 0);
            // SAFETY: the array has that room.
            check(unsafe {
                sys::ddp_buckets_lost_workers(self.raw, ranks.as_mut_ptr(), room, &mut count)
            })?;
            ranks.resize(count, 0);
            if count <= room {
                return Ok(ranks.into_iter().filter_map(index).collect());
            }
        }
    }
}
