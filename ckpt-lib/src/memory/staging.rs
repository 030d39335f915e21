//! Holding a job's bulk in the proxy until its processes exist.
//!
//! Each block is freed as soon as it has been filled in, so the host needs little more memory than the job does.

use super::available::{available_bytes, working_bytes};
use crate::parallel::lock;
use crate::sys::mmap::{BLOCK_BYTES, Block};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use ckpt_storage::CHUNK_BYTES;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

const BLOCK: u64 = BLOCK_BYTES as u64;
const BLOCKS_PER_MAPPING: usize = 32;

/// A pid, and an address divided by the size of a block.
pub type BlockId = (i32, u64);

pub fn block_id(pid: i32, address: u64) -> BlockId {
    (pid, address / BLOCK)
}

/// What one page table of one process is to map.
#[derive(Debug)]
pub struct StagedBlock(Block);

impl StagedBlock {
    /// The bytes for the addresses `range`, which must lie in this block.
    pub fn bytes(&mut self, range: &Range<u64>) -> &mut [u8] {
        &mut self.0.bytes()[(range.start % BLOCK) as usize..][..(range.end - range.start) as usize]
    }
}

/// Many threads may use it at once.
#[derive(Debug, Default)]
pub struct Staging {
    blocks: Mutex<BTreeMap<BlockId, StagedBlock>>,
    /// Blocks that have not been touched: those for little, and those that will be nearly full.
    unused: Mutex<[Vec<Block>; 2]>,
}

impl Staging {
    /// Makes a block, of which `used_bytes` are about to be written. It fails if the host's memory is running short.
    pub fn new_block(&self, used_bytes: usize) -> Result<StagedBlock> {
        let is_dense = used_bytes > BLOCK_BYTES * 3 / 4;
        let mut block = self.unused_block(is_dense)?;
        if is_dense {
            block.populate();
        }
        Ok(StagedBlock(block))
    }

    fn unused_block(&self, is_dense: bool) -> Result<Block> {
        let unused = &mut lock(&self.unused)[usize::from(is_dense)];
        if unused.is_empty() {
            let available = available_bytes()?;
            let needed = working_bytes() + 2 * BLOCKS_PER_MAPPING as u64 * BLOCK;
            ensure!(available >= needed, "only {} of its memory is left", ByteSize(available));
            *unused = Block::map_many(BLOCKS_PER_MAPPING, is_dense)?;
        }
        Ok(unused.pop().expect("some have just been made"))
    }

    /// Puts `bytes`, which cross no multiple of the chunk size, at `address` of `pid`.
    pub fn write(&self, pid: i32, address: u64, bytes: &[u8]) -> Result<()> {
        let id = block_id(pid, address);
        // A block is slow to make, so other threads are not kept waiting for that.
        if !lock(&self.blocks).contains_key(&id) {
            // The block's other chunks are taken to be as full as this one.
            let block = self.new_block(bytes.len() * (BLOCK_BYTES / CHUNK_BYTES))?;
            lock(&self.blocks).entry(id).or_insert(block);
        }
        let mut blocks = lock(&self.blocks);
        let block = blocks.get_mut(&id).context("memory has arrived after it was filled in")?;
        block.bytes(&(address..address + bytes.len() as u64)).copy_from_slice(bytes);
        Ok(())
    }

    pub fn insert(&self, id: BlockId, block: StagedBlock) {
        lock(&self.blocks).insert(id, block);
    }

    pub fn take(&self, id: BlockId) -> Option<StagedBlock> {
        lock(&self.blocks).remove(&id)
    }
}
