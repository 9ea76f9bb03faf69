//! From a spec to a submission in one site's terms. This is a pure function, the same for every backend.

use super::{
    catalogue::{Card, Name},
    check::GpuCheck,
    choose::{Chooser, memory_to_reserve},
    facts::Wish,
    preflight,
    survey::Inventory,
};
use crate::{
    Error, ErrorKind, GpuMode, GpuOption, GpuPlan, GpuRequest, GpuScope, GpuUnit, GpuVendor, HostMemory,
    JobSpec, Memory, Native, OptionRole, Profile, Result, Rules, Submission,
    profile::{MemoryForm, SiteCard, Spelling, TagPlace},
    usage::HeldGpus,
};

/// A script's own option stands for its request only while the fields still say what the option does.
fn forget_if_edited(request: &mut GpuRequest, rules: &Rules) {
    let own = request.as_written.as_ref().filter(|option| option.family == rules.family);
    if let Some(read) = own.zip(rules.gpus.read_option).and_then(|(option, read)| read(option))
        && *request != (GpuRequest { as_written: request.as_written.clone(), ..read })
    {
        request.as_written = None;
    }
}

impl Submission {
    /// Puts a spec in a site's terms, or refuses it. Its working directory must be absolute, or is taken from `/`.
    ///
    /// A [`Client`](crate::Client) does this with the cluster's own inventory.
    ///
    /// ```
    /// use hpc_core::{Family, GpuRequest, JobSpec, Memory, Node, NodeGpus, Profile, Submission};
    /// use hpc_core::backend::{Feature, Inventory, Rules};
    ///
    /// let nodes = [Node::new("n1", 8).gpus(NodeGpus::new("t4", 2)), Node::new("n2", 8).gpus(NodeGpus::new("a100_80gb", 4))];
    /// let (profile, spec) = (Profile::default(), JobSpec::new("train").gpus(GpuRequest::new(1).memory(Memory::gib(40))));
    /// let inventory = Inventory::new(&nodes, Vec::new(), &profile);
    ///
    /// let mut rules = Rules::new(Family::Named("PBS"), [Feature::Gpus]);
    /// rules.gpus.selects_card = true;
    /// let submission = Submission::resolve(spec, &rules, &profile, Some(&inventory))?;
    /// assert_eq!(submission.gpus().unwrap().card.as_deref(), Some("a100_80gb"));
    /// # Ok::<(), hpc_core::Error>(())
    /// ```
    pub fn resolve(
        spec: JobSpec,
        rules: &Rules,
        profile: &Profile,
        inventory: Option<&Inventory>,
    ) -> Result<Self> {
        let mut submission = Self::new(spec, rules)?;
        if rules.passes_specs_on {
            return Ok(submission);
        }
        submission.spec.gpus.iter_mut().for_each(|request| forget_if_edited(request, rules));
        let (request, own_features) = (submission.spec.gpus.clone(), submission.spec.features.len());
        submission.add_site_options(profile, rules);
        submission.choose_container_runtime(profile, rules)?;
        if request.is_some() {
            let queue = profile.gpus.queue.clone().filter(|_| submission.spec.queue.is_none());
            submission.spell(&Spelling { queue, ..profile.gpus.always() }, rules)?;
        }
        submission.spec.queue =
            submission.spec.queue.take().or_else(|| profile.queue.clone().filter(|_| request.is_none()));
        if rules.gpus.is_checked_on_node && !profile.gpus.skip_check {
            submission.gpu_check =
                request.as_ref().map(|request| GpuCheck::new(request, submission.spec.layout()));
        }
        submission.held_gpus =
            request.as_ref().map(|request| HeldGpus::new(request, submission.spec.layout()));
        let is_for_gpus = |role| matches!(role, OptionRole::GpusOnEachNode | OptionRole::GpusAnywhere);
        submission.is_sampled = !profile.gpus.skip_sampling
            && (request.is_some() || rules.roles(&submission.spec).any(is_for_gpus));
        match request {
            Some(request) if request.as_written.iter().any(|option| option.family == rules.family) => {
                submission.route_as_written(&request, rules, profile, inventory);
                submission.spec.native.splice(0..0, request.as_written);
                submission.spec.gpus = None;
            }
            Some(request) => submission.resolve_gpus(request, rules, profile, inventory)?,
            None => {}
        }
        let spec = &mut submission.spec;
        if spec.features.len() > own_features
            && let Some(option) =
                spec.native.iter().find(|option| (rules.role_of)(option) == OptionRole::ReplacesFeatures)
        {
            let cause = format!("{option} would replace the features that select the GPU");
            return Err(Error::invalid("native", cause).with_hint("leave it out"));
        }
        if profile.tag == TagPlace::Name
            && spec.native.iter().any(|option| (rules.role_of)(option) == OptionRole::WaitsForSameName)
        {
            let cause = "it is to wait for jobs of its name, but the profile's `tag` gives each job a name of its own";
            return Err(Error::invalid("native", cause)
                .with_hint("remove `tag` from the profile: a site that replaces comments needs no setting"));
        }
        spec.queue = spec.queue.take().or_else(|| profile.queue.clone());
        spec.account = spec.account.take().or_else(|| profile.account.clone());
        if let Some(inventory) = submission.usable(rules, inventory).filter(|_| profile.preflight) {
            preflight::check(&submission.spec, rules, inventory)?;
        }
        submission.convert_memory(profile.memory_form)?;
        // The profile may have added to it.
        rules.check(&submission.spec)?;
        Ok(submission)
    }

    /// Adds what the profile has for every job. The job's own option or field outranks the site's.
    fn add_site_options(&mut self, profile: &Profile, rules: &Rules) {
        self.selects_by_memory = profile.select_by_memory;
        if !rules.takes_site_options {
            return;
        }
        let mut options: Vec<Native> =
            profile.options.iter().map(|text| Native::of(rules.family, text)).collect();
        options.retain(|option| {
            rules.repeated_options.contains(&option.name.as_str())
                || self.spec.native.iter().all(|own| own.name != option.name)
        });
        self.spec.native.splice(0..0, options.into_iter().map(|option| Native { line: Some(0), ..option }));
    }

    /// The inventory, unless it is empty, of another cluster, or does not know the queue.
    fn usable<'a>(&self, rules: &Rules, inventory: Option<&'a Inventory>) -> Option<&'a Inventory> {
        let knows = |inventory: &Inventory, queue: &str| !inventory.scope(Some(queue)).is_empty();
        inventory.filter(|inventory| {
            self.clusters(rules).is_none()
                && !inventory.classes.is_empty()
                && self.spec.queue.iter().all(|queue| knows(inventory, queue))
        })
    }

    pub(super) fn resolve_gpus(
        &mut self,
        mut request: GpuRequest,
        rules: &Rules,
        profile: &Profile,
        inventory: Option<&Inventory>,
    ) -> Result<()> {
        let mut plan = self.plan_for(&request, rules, profile)?;
        if plan.unit == GpuUnit::Device && request.mode != GpuMode::Shared {
            self.spell_memory(&mut request, &mut plan, rules, profile)?;
        }
        if plan.card.is_some()
            || (plan.unit == GpuUnit::Device
                && self.spell_card(&request, &mut plan, rules, profile, inventory)?)
        {
            self.gpus = Some(plan);
            return Ok(());
        }
        self.spec.queue = self.spec.queue.take().or_else(|| profile.queue.clone());
        self.take_queue_from_options(rules);
        self.spec.account = self.spec.account.take().or_else(|| profile.account.clone());
        let wish = Wish::new(&request);
        let Some(inventory) = self.usable(rules, inventory) else {
            self.gpus = Some(self.unchecked(&wish, plan, rules)?);
            return Ok(());
        };
        if self.ask_by_queue(&wish, rules, inventory)? {
            return Ok(());
        }
        let lists_all = !inventory.has_unlisted_nodes(self.spec.queue.as_deref());
        let insists = lists_all && profile.preflight && preflight::knows_the_layout(&self.spec, rules);
        if insists {
            preflight::check(&self.spec, rules, inventory)?;
        }
        let choice = match (Chooser {
            spec: &self.spec,
            wish: Wish::new(&request),
            plan: plan.clone(),
            rules,
            inventory,
        })
        .choose(insists)
        {
            Ok(choice) => choice,
            Err(refusal) if profile.preflight && lists_all => return Err(refusal),
            Err(refusal) => {
                return self
                    .unchecked(&wish, plan, rules)
                    .map(|plan| self.gpus = Some(plan))
                    .map_err(|_| refusal);
            }
        };
        self.spec.features.extend((!choice.any_feature.is_empty()).then_some(choice.any_feature));
        self.spec.excluded_nodes.extend(choice.excluded);
        self.notes.extend(choice.notes);
        self.fallback_card = choice.fallback_card;
        self.gpus = Some(choice.plan);
        self.route(choice.queues, choice.availability, rules, profile, inventory)
    }

    /// The count, its scope and the mode.
    fn plan_for(&mut self, request: &GpuRequest, rules: &Rules, profile: &Profile) -> Result<GpuPlan> {
        let spelling = profile.gpus.modes.get(&request.mode);
        let refuse = |field, cause: String, hint: &str| Err(Error::unsupported(field, cause).with_hint(hint));
        let unit = match request.mode {
            _ if spelling.is_some_and(|spelling| spelling.refuse) => {
                return refuse(
                    "gpus.mode",
                    format!("this site does not allow {} GPUs", request.mode),
                    "use another mode",
                );
            }
            _ if spelling.is_some() => GpuUnit::Device,
            mode if !rules.gpus.modes.contains(&mode) => {
                return refuse(
                    "gpus.mode",
                    format!("{} has no option for {mode} mode", rules.family),
                    "use dedicated, or give the site's own option in a profile",
                );
            }
            GpuMode::Shared if rules.gpus.counts_shares => GpuUnit::Shard,
            GpuMode::Mps if rules.gpus.counts_shares => GpuUnit::MpsShare,
            _ => GpuUnit::Device,
        };
        if let Some(spelling) = spelling {
            self.spell(spelling, rules)?;
        }

        let layout = self.spec.layout();
        let mut plan = GpuPlan {
            unit,
            mode: request.mode,
            option: profile.gpus.option,
            ..GpuPlan::new(request.count, request.scope)
        };
        let is_per_node_only =
            unit != GpuUnit::Device || matches!(plan.option, Some(GpuOption::Gres | GpuOption::Rusage));
        // With one task, a count for the job still leaves the scheduler free to add nodes.
        let nodes = layout.nodes.filter(|_| plan.scope != GpuScope::Task || is_per_node_only);
        if let Some(nodes) = nodes.filter(|nodes| {
            plan.in_all(layout).is_multiple_of(u64::from(*nodes)) && layout.tasks.is_multiple_of(*nodes)
        }) {
            (plan.count, plan.scope) = (plan.per_node(layout.tasks / nodes, nodes), GpuScope::Node);
        }
        if is_per_node_only && plan.scope != GpuScope::Node {
            return refuse(
                "gpus.count",
                "here GPUs can only be counted for each node".into(),
                "set `nodes` so that they divide evenly",
            );
        }
        if unit != GpuUnit::Device && plan.count > 1 {
            return refuse(
                "gpus.count",
                format!("{} shares only one GPU of a node with a job", rules.family),
                "ask for one, or for dedicated GPUs",
            );
        }
        let wish = Wish::new(request);
        if rules.gpus.selects_memory {
            plan.memory = memory_to_reserve(&wish);
        }
        if rules.gpus.selects_vendor {
            plan.vendor = request.vendor;
        }
        if rules.gpus.cuts_mig {
            plan.mig = wish.slice();
        }
        Ok(plan)
    }

    fn spell(&mut self, spelling: &Spelling, rules: &Rules) -> Result<()> {
        let spec = &mut self.spec;
        if let (Some(named), Some(needed)) = (&spec.queue, &spelling.queue)
            && named != needed
        {
            return Err(Error::invalid("queue", format!("the profile has such GPUs in queue {needed:?}"))
                .with_hint("leave the queue out"));
        }
        spec.queue = spec.queue.take().or_else(|| spelling.queue.clone());
        spec.account = spec.account.take().or_else(|| spelling.account.clone());
        spec.features.extend(spelling.features.iter().map(|feature| vec![feature.clone()]));
        if rules.takes_site_options {
            spec.native.extend(spelling.options.iter().map(|option| Native::of(rules.family, option)));
        }
        Ok(())
    }

    /// Where the site has its own way to ask for a least size, that takes care of the memory.
    fn spell_memory(
        &mut self,
        request: &mut GpuRequest,
        plan: &mut GpuPlan,
        rules: &Rules,
        profile: &Profile,
    ) -> Result<()> {
        let (Some(memory), Some(way)) = (request.memory, &profile.gpus.memory) else { return Ok(()) };
        // The site's way may be another scheduler's. The nodes' own listing then has to do.
        if (way.gres.is_some() && rules.gpus.resource_option.is_none())
            || (way.r#type.is_some() && !rules.gpus.selects_card)
        {
            return Ok(());
        }
        let wanted = memory.as_mib().div_ceil(1024);
        let mut sizes: Vec<u64> = if way.sizes.is_empty() {
            vec![wanted]
        } else {
            way.sizes.iter().copied().filter(|size| *size >= wanted).collect()
        };
        sizes.sort_unstable();
        let Some(least) = sizes.first() else {
            let error = Error::new(ErrorKind::Unsatisfiable, format!("no GPU here has {memory:#}"))
                .with_field("gpus.memory");
            return Err(error.with_hint(format!("the profile's sizes in GiB are {:?}", way.sizes)));
        };
        let filled = |pattern: &String, size: &u64| pattern.replace("{gb}", &size.to_string());
        let rest = GpuRequest { memory: None, ..request.clone() };
        if way.r#type.is_some() && !rest.is_for_any_gpu() {
            return Ok(());
        }
        plan.card = way.r#type.as_ref().map(|pattern| filled(pattern, least));
        if let (Some(pattern), Some(option)) = (&way.gres, rules.gpus.resource_option) {
            self.spec.native.push(Native::new(rules.family, option).value(filled(pattern, least)));
        }
        self.spec.features.extend(
            way.feature.iter().map(|pattern| sizes.iter().map(|size| filled(pattern, size)).collect()),
        );
        *request = rest;
        Ok(())
    }

    /// Asks for the profile's own cards, if one of them would do.
    fn spell_card(
        &mut self,
        request: &GpuRequest,
        plan: &mut GpuPlan,
        rules: &Rules,
        profile: &Profile,
        inventory: Option<&Inventory>,
    ) -> Result<bool> {
        // A type alone only tells the inventory what a card is, and the inventory can leave more choice.
        let is_told_to_inventory = |card: &SiteCard| {
            let mut kinds = self
                .usable(rules, inventory)
                .into_iter()
                .flat_map(|inventory| &inventory.classes)
                .flat_map(|class| &class.kinds);
            card.queue.is_none()
                && card.options.is_empty()
                && card.r#type.is_some()
                && kinds.any(|kind| kind.gpus.card == card.r#type)
        };
        let wish = Wish::new(request);
        let is_in_queue = |card: &&SiteCard| {
            card.queue.is_none()
                || self.spec.queue.is_none()
                || card.queue == self.spec.queue
                || self.spec.queue == profile.gpus.queue
        };
        let cards: Vec<&SiteCard> = profile
            .gpus
            .cards
            .iter()
            .filter(is_in_queue)
            .filter(|card| card.r#type.is_none() || rules.gpus.selects_card)
            .filter(|card| wish.shortfall(&card.facts()).is_none())
            .collect();
        let is_needless = request.is_for_any_gpu()
            && (self.spec.queue.is_some()
                || cards.iter().any(|card| card.queue.is_none())
                || cards.len() < profile.gpus.cards.len()
                || inventory.is_some());
        let Some(first) = cards.first().filter(|first| !is_needless && !is_told_to_inventory(first)) else {
            return Ok(false);
        };

        let alike =
            || cards.iter().filter(|card| (&card.r#type, &card.options) == (&first.r#type, &first.options));
        let mut spelling = Spelling {
            features: first.features.clone(),
            options: first.options.clone(),
            ..Spelling::default()
        };
        if first.features.len() == 1 {
            let same_queue = alike().filter(|card| card.queue == first.queue && card.features.len() == 1);
            self.spec.features.push(same_queue.map(|card| card.features[0].clone()).collect());
            spelling.features.clear();
        }
        let queues = alike().filter(|card| {
            card.features == first.features && (first.features.is_empty() || card.queue == first.queue)
        });
        let queues: Vec<&str> = queues.filter_map(|card| card.queue.as_deref()).collect();
        if first.queue.is_some() {
            self.spec.queue = Some(queues.join(","));
        }
        self.spell(&spelling, rules)?;
        plan.card.clone_from(&first.r#type);
        plan.vendor = plan
            .vendor
            .or(first.facts().vendor.filter(|vendor| rules.gpus.selects_vendor && *vendor == GpuVendor::Amd));
        Ok(true)
    }

    /// With no inventory to go by, only what the scheduler itself can select is possible.
    fn unchecked(&mut self, wish: &Wish<'_>, mut plan: GpuPlan, rules: &Rules) -> Result<GpuPlan> {
        let request = wish.request;
        let card = request.cards.first().filter(|_| request.cards.len() == 1);
        // What the catalogue says of the card may settle the rest.
        let is_settled = card.is_some_and(|card| {
            wish.shortfall(&crate::GpuFacts::of(&crate::NodeGpus::new(card, 1))).is_none()
        });
        let gpus = &rules.gpus;
        // Unless the scheduler cuts it, a slice is asked for by its name, in place of a card's.
        let slice = if gpus.cuts_mig { None } else { request.mig.as_ref() };
        let names = request.cards.len() + usize::from(slice.is_some());
        let open = [
            ("gpus.card", names > usize::from(gpus.selects_card)),
            (
                "gpus.memory",
                request.memory.is_some()
                    && !gpus.selects_memory
                    && (!is_settled || plan.unit != GpuUnit::Device),
            ),
            ("gpus.vendor", request.vendor.is_some() && !gpus.selects_vendor && !is_settled),
            ("gpus.capability", request.capability.is_some() && !is_settled),
        ];
        if let Some((field, _)) = open.iter().find(|(_, is_open)| *is_open) {
            let place = self
                .spec
                .queue
                .as_ref()
                .map_or_else(|| "this cluster".to_owned(), |queue| format!("queue {queue:?}"));
            let cause =
                format!("{} cannot select by this, and the nodes of {place} cannot be listed", rules.family);
            let hint = "check the queue, name one card as the scheduler does, or describe the cards in a site profile";
            return Err(Error::unsupported(field, cause).with_hint(hint));
        }
        let known = card.and_then(|card| Card::named(card));
        let is_amd = known.is_some_and(|card| card.vendor == GpuVendor::Amd);
        if is_amd && matches!(request.mode, GpuMode::Mps | GpuMode::ExclusiveProcess) {
            return Err(Error::invalid("gpus.mode", "only NVIDIA cards have this")
                .with_hint("leave it out for AMD cards"));
        }
        plan.card = card.or(slice).cloned();
        if let Some(card) = card {
            let alias = known.zip(gpus.card_aliases).and_then(|(known, aliases)| known.alias(aliases));
            if let Some(alias) = alias
                && Name::read(card).rest.is_empty()
            {
                plan.card = Some(alias.to_owned());
            }
            if gpus.accepts_unknown_cards {
                self.notes.push(format!(
                    "card {card:?} could not be checked, and {} lets a job with an unknown model wait for ever",
                    rules.family
                ));
            }
        }
        if gpus.selects_vendor && is_amd {
            plan.vendor = plan.vendor.or(Some(GpuVendor::Amd));
        }
        plan.count = if plan.unit == GpuUnit::MpsShare { 100 } else { plan.count };
        Ok(plan)
    }

    fn convert_memory(&mut self, form: Option<MemoryForm>) -> Result<()> {
        let (Some(form), Some(memory)) = (form, self.spec.memory) else { return Ok(()) };
        let layout = self.spec.layout();
        let need = self.spec.per_node(layout.nodes.unwrap_or(1));
        let each = |parts: u32| Memory::mib(need.memory.as_mib().div_ceil(parts.max(1).into()));
        self.spec.memory = Some(match (form, memory) {
            (MemoryForm::PerNode, HostMemory::PerNode(_))
            | (MemoryForm::PerCpu, HostMemory::PerCpu(_) | HostMemory::PerTask(_)) => memory,
            (MemoryForm::PerGpu, _) if need.gpus == 0 => memory,
            (MemoryForm::PerGpu, HostMemory::PerGpu(_)) => memory,
            _ if layout.nodes.is_none() => {
                return Err(Error::unsupported(
                    "memory",
                    "this site counts memory another way, and the tasks on each node are not known",
                )
                .with_hint("set `nodes`"));
            }
            (MemoryForm::PerNode, _) => HostMemory::PerNode(need.memory),
            // The node with the fewest tasks must still get it all.
            (MemoryForm::PerCpu, _) => HostMemory::PerCpu(each(
                (layout.tasks / layout.nodes.unwrap_or(1)).saturating_mul(layout.cpus_per_task),
            )),
            (MemoryForm::PerGpu, _) => HostMemory::PerGpu(each(need.gpus)),
        });
        Ok(())
    }
}
