from harness import in_new_process

from sparkgap.backends import catalogue


def test_each_backend_is_listed_under_its_own_name():
    assert [backend.name for backend in catalogue.backends()] == list(catalogue.DEVICES)


def test_a_device_in_one_file_reaches_registration_auto_and_the_commands():
    output = in_new_process(
        """
        import pathlib, pickle, pytest, backends.toy, lightning as L, sparkgap, sparkgap.fabric
        from harness import Net, assert_same, fit
        from sparkgap.cli import main

        assert main(["devices"]) == 0
        assert {ours.auto_strategy().strategy_name for ours in (sparkgap, sparkgap.fabric)} == {"toy_ddp"}
        pathlib.Path("train.py").write_text("import lightning as L; print(L.Trainer(devices=1).strategy.strategy_name)")
        assert main(["run", "--accelerator", "toy", "train.py"]) == 0

        run = fit(Net, accelerator="toy", devices=[1])
        assert backends.toy.ToyBackend.claimed_units[-1] == 1
        assert_same(run.observed(), fit(Net, "cpu").observed())
        assert type(pickle.loads(pickle.dumps(run.trainer.strategy))) is type(run.trainer.strategy)
        assert isinstance(L.Fabric(strategy="toy_ddp").strategy, L.fabric.strategies.DDPStrategy)
        with pytest.raises(Exception, match="replay=True is not possible on this device"):
            type(run.trainer.strategy)(replay=True)

        catalogue = backends.toy.catalogue.DEVICES
        catalogue["xla"] = catalogue.pop("xla")  # The doctor checks the first device that is present.
        backends.toy.ToyBackend.units = lambda _: [0]  # A subprocess would not find this backend in the catalogue.
        assert main(["doctor"]) == 0
        """,
        TOY_SPEED="7",
    ).stdout
    for line in ("usable: 2 x Toy 1", "1 x Toy 1, 1.0 GiB each", "single_toy", "TOY_SPEED=7", "Checks on toy (Toy 1)"):
        assert line in output
