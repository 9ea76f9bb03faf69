use std::{
    collections::HashMap,
    ffi::OsString,
    sync::{Arc, mpsc},
    time::Duration,
};

use hpc_core::{Error, ErrorKind, GpuRequest, Result};
use tokio::sync::{Semaphore, oneshot};

use crate::{Amd, CudaProperties, Device, DeviceSource, Nvidia, Sampler, Verdict, cuda, visibility};

type Source = Arc<dyn DeviceSource>;

/// Asks about GPUs from async code, with a deadline, since a sick driver blocks for ever.
///
/// Queries run one at a time on a thread of their own. One that hangs keeps neither the runtime nor the
/// process from ending.
///
/// ```
/// # #[tokio::main] async fn main() -> hpc_gpu::Result<()> {
/// let host = hpc_gpu::Host::new();
/// assert!(host.visible().await?.len() <= host.devices().await?.len());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Host {
    sources: Vec<Source>,
    variables: Option<HashMap<String, String>>,
    cuda_library: OsString,
    deadline: Duration,
    turn: Arc<Semaphore>,
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    /// This host, with NVIDIA's and AMD's drivers.
    pub fn new() -> Self {
        Self::with(Nvidia::new()).and(Amd::new())
    }

    /// A host with this source of devices alone.
    pub fn with(source: impl DeviceSource) -> Self {
        let (cuda_library, turn) = ("libcuda.so.1".into(), Arc::new(Semaphore::new(1)));
        Self {
            sources: vec![Arc::new(source)],
            variables: None,
            cuda_library,
            deadline: Duration::from_secs(10),
            turn,
        }
    }

    /// Adds a source.
    pub fn and(mut self, source: impl DeviceSource) -> Self {
        self.sources.push(Arc::new(source));
        self
    }

    /// Goes by these variables, and not by this process's.
    pub fn variables<S: Into<String>>(self, variables: impl IntoIterator<Item = (S, S)>) -> Self {
        Self {
            variables: Some(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()),
            ..self
        }
    }

    /// Loads the CUDA driver from this path.
    pub fn cuda_library(self, path: impl Into<OsString>) -> Self {
        Self { cuda_library: path.into(), ..self }
    }

    /// Sets how long a query may take. 10 s by default.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Every GPU, each followed by its MIG slices. One that has failed is listed with its fault.
    pub async fn devices(&self) -> Result<Vec<Device>> {
        self.ask(Self::list).await
    }

    /// The devices that this process may use, in its runtime's order: NVIDIA's, then AMD's.
    ///
    /// It reads `CUDA_VISIBLE_DEVICES`, `ROCR_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` as the vendors' runtimes
    /// do. On a host with NVIDIA cards of several kinds, the order is sure only with
    /// `CUDA_DEVICE_ORDER=PCI_BUS_ID`. If all that would be visible have failed, that is the error.
    pub async fn visible(&self) -> Result<Vec<Device>> {
        self.ask(Self::list_visible).await
    }

    /// Whether the visible GPUs meet a request, and what differs.
    ///
    /// ```
    /// use hpc_gpu::{GpuRequest, Host, Memory, testing::FakeDevices};
    ///
    /// # #[tokio::main] async fn main() -> hpc_gpu::Result<()> {
    /// let host = FakeDevices::nvidia("Tesla T4", Memory::gib(15), 1).host();
    /// assert!(host.verify(&GpuRequest::new(1).memory(Memory::gib(16))).await?.is_met());
    /// assert_eq!(host.verify(&GpuRequest::new(1).card("a100")).await?.to_string(), "Tesla T4: it is another card");
    /// # Ok(()) }
    /// ```
    pub async fn verify(&self, request: &GpuRequest) -> Result<Verdict> {
        Ok(Verdict::of(self.visible().await?, request))
    }

    /// The CUDA driver's own account of the visible devices. It creates no context.
    ///
    /// It does initialise CUDA in this process. That fixes the visible set, and a child that is forked without
    /// starting another program can then use no GPU.
    pub async fn cuda_properties(&self) -> Result<Vec<CudaProperties>> {
        self.ask(|host| {
            cuda::properties(&host.cuda_library).map_err(|error| error.during("ask the CUDA driver"))
        })
        .await
    }

    /// Starts sampling the visible devices at this interval.
    pub async fn sample(&self, interval: Duration) -> Result<Sampler> {
        Ok(Sampler::new(self.clone(), self.ask(Self::visible_with_sources).await?, interval))
    }

    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        match &self.variables {
            Some(variables) => variables.get(name).cloned(),
            None => std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()),
        }
    }

    fn with_sources(&self) -> Result<(Vec<Device>, Vec<Source>)> {
        let mut all = Vec::new();
        for source in &self.sources {
            let devices = source.devices().map_err(|error| error.during("list the GPUs"))?;
            all.extend(devices.into_iter().map(|device| (device, source.clone())));
        }
        Ok(all.into_iter().unzip())
    }

    fn visible_with_sources(&self) -> Result<Vec<(Device, Source)>> {
        let (devices, sources) = self.with_sources()?;
        let (healthy, failed): (Vec<&Device>, Vec<&Device>) =
            visibility::select(&devices, |name| self.variable(name))
                .into_iter()
                .partition(|device| device.fault.is_none());
        if let Some(Device { name, fault: Some(fault), .. }) = failed.first().filter(|_| healthy.is_empty()) {
            return Err(Error::new(ErrorKind::Unavailable, fault)
                .during(format!("use {name}"))
                .with_hint("`hpc devices` lists every GPU of this host"));
        }
        let with_source = |device: &Device| {
            devices
                .iter()
                .zip(&sources)
                .find(|(listed, _)| std::ptr::eq(*listed, device))
                .map(|(device, source)| (device.clone(), source.clone()))
        };
        Ok(healthy.into_iter().filter_map(with_source).collect())
    }

    pub(crate) fn list(&self) -> Result<Vec<Device>> {
        Ok(self.with_sources()?.0)
    }

    pub(crate) fn list_visible(&self) -> Result<Vec<Device>> {
        Ok(self.visible_with_sources()?.into_iter().map(|(device, _)| device).collect())
    }

    /// A runtime would wait for its own blocking threads as it shuts down.
    fn start(&self, work: impl FnOnce(&Self) + Send + 'static) -> Result<()> {
        let host = self.clone();
        let thread = std::thread::Builder::new().name("hpc-gpu".into()).spawn(move || work(&host));
        thread
            .map(drop)
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()).during("start a thread"))
    }

    fn no_answer(&self) -> Error {
        Error::new(ErrorKind::Timeout, format!("the GPU driver gave no answer in {:?}", self.deadline))
            .with_hint("a GPU may have failed: see `dmesg`, and tell the site")
    }

    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let answer = async {
            // A query that hangs keeps its turn, so that threads do not pile up behind it.
            let turn = self.turn.clone().acquire_owned().await;
            let (sender, receiver) = oneshot::channel();
            self.start(move |host| drop((sender.send(query(host)), turn)))?;
            receiver.await.unwrap_or_else(|_| Err(self.no_answer()))
        };
        tokio::time::timeout(self.deadline, answer).await.unwrap_or_else(|_| Err(self.no_answer()))
    }

    pub(crate) fn wait_for<T: Send + 'static>(&self, query: fn(&Self) -> Result<T>) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        self.start(move |host| drop(sender.send(query(host))))?;
        receiver.recv_timeout(self.deadline).unwrap_or_else(|_| Err(self.no_answer()))
    }
}
